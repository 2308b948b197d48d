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

extern const bool kIsZen5;

#if defined(__x86_64__)
// These read CPUID themselves, since __builtin_cpu_supports finds nothing in a library for Windows.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Says whether the system keeps these kinds of register, as bits of XCR0, when it switches threads.
inline bool system_saves(unsigned registers) {
  if (!has_all(Cpuid(1, 0).ecx, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#if defined(__APPLE__)
  low |= 0xe0;  // macOS turns on AVX-512's registers when a thread first uses them.
#endif
  return has_all(low, registers);
}

inline bool has_avx2() {
  return system_saves(0x06) && has_all(Cpuid(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C) &&
         has_all(Cpuid(7, 0).ebx, bit_AVX2);
}

inline bool has_avx_vnni() { return has_avx2() && has_all(Cpuid(7, 1).eax, 1 << 4); }

inline bool has_avx512() {
  return has_avx2() && system_saves(0xe0) &&
         has_all(Cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

inline bool has_avx512_vnni() { return has_avx512() && has_all(Cpuid(7, 0).ecx, bit_AVX512VNNI); }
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
