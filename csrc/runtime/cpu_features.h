// Asks the CPU what it can do. The conditions in CMakeLists.txt are written with these helpers.
#pragma once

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

#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(#feature)

// Tests a bit of CPUID's EAX, for features that older compilers have no name for.
inline bool cpuid_eax_has(unsigned leaf, unsigned subleaf, int bit) {
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d) && (a >> bit & 1);
}
#elif defined(__aarch64__)
inline bool has_dot_product() {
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

}  // namespace forerun
