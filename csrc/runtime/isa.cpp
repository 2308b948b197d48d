#include "runtime/isa.h"

#include <stdexcept>

namespace forerun {

#define FORERUN_DECLARE_ISA(name) \
  namespace name {                \
  extern const Kernels kKernels;  \
  }
FORERUN_DECLARE_ISA(scalar)
FORERUN_DECLARE_ISA(avx2)
FORERUN_DECLARE_ISA(avx512)

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back({"avx512", &avx512::kKernels});
  }
  if (has_avx2) found.push_back({"avx2", &avx2::kKernels});
#endif
  found.push_back({"scalar", &scalar::kKernels});
  return found;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect()) names.push_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : detect()) {
    if (name == isa.name) return *isa.kernels;
  }
  throw std::invalid_argument("this CPU has no '" + name + "' kernels");
}

}  // namespace forerun
