#include "runtime/isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace forerun {

#define FORERUN_DECLARE_ISA(name) \
  namespace name {                \
  extern const Kernels kKernels;  \
  }
FORERUN_DECLARE_ISA(scalar)
FORERUN_DECLARE_ISA(avx2)
FORERUN_DECLARE_ISA(avxvnni)
FORERUN_DECLARE_ISA(avx512)
FORERUN_DECLARE_ISA(neon)

namespace {

#if defined(__x86_64__)
// Every CPU with AVX2 and FMA has F16C too.
[[maybe_unused]] bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avxvnni() {
  unsigned a = 0, b, c, d;
  return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__)
[[maybe_unused]] bool has_neon() {
#if defined(__APPLE__)
  int has = 0;
  size_t size = sizeof has;
  // Systems too old to know the name run only on chips that have it.
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) != 0 || has;
#else
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}
#endif

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// Asked once: under a hypervisor, CPUID is slow.
const std::vector<Isa>& detect() {
  static const std::vector<Isa> kFound = [] {
    std::vector<Isa> found;
#if defined(FORERUN_HAS_avx512)
    if (has_avx512()) found.push_back({"avx512", &avx512::kKernels});
#endif
#if defined(FORERUN_HAS_avxvnni)
    if (has_avxvnni()) found.push_back({"avxvnni", &avxvnni::kKernels});
#endif
#if defined(FORERUN_HAS_avx2)
    if (has_avx2()) found.push_back({"avx2", &avx2::kKernels});
#endif
#if defined(FORERUN_HAS_neon)
    if (has_neon()) found.push_back({"neon", &neon::kKernels});
#endif
    found.push_back({"scalar", &scalar::kKernels});
    return found;
  }();
  return kFound;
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
