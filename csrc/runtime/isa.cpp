#include "runtime/isa.h"

#include <stdexcept>

#include "isas.h"  // CMakeLists.txt writes it.

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#ifndef HWCAP2_I8MM  // Older C libraries have no name for it.
#define HWCAP2_I8MM (1 << 13)
#endif
#endif

namespace forerun {

#define FORERUN_DECLARE(name, condition) \
  namespace name {                       \
  extern const Kernels kKernels;         \
  }
FORERUN_ISAS(FORERUN_DECLARE)

namespace {

// The conditions in CMakeLists.txt are written with these helpers.
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(#feature)

// Tests a bit of CPUID's EAX, for features that older compilers have no name for.
[[maybe_unused]] bool cpuid_eax_has(unsigned leaf, unsigned subleaf, int bit) {
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d) && (a >> bit & 1);
}
#elif defined(__aarch64__)
[[maybe_unused]] bool has_dot_product() {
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

// Returns the instruction sets that this CPU runs. It asks once: under a hypervisor, CPUID is slow.
const std::vector<Isa>& detect() {
  static const std::vector<Isa> kFound = [] {
    std::vector<Isa> found;
#define FORERUN_DETECT(name, condition) \
  if (condition) found.insert(found.begin(), {#name, &name::kKernels});
    FORERUN_ISAS(FORERUN_DETECT)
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
