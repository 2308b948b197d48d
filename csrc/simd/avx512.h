// Implements the vector layer for AVX-512 with VNNI. scalar.h defines each operation.
#pragma once

#include "simd/x86_512.h"

namespace forerun::avx512 {

// Around intrinsics, GCC regroups these sums, and copies each to another register and back.
#if defined(__AVX512VNNI__) && !defined(__clang__)
inline I32 dot_quads(I32 sum, U32 a, I32 b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline I32 add_product(I32 sum, I32 a, I32 b) {
  asm("vpmulld %2, %1, %1; vpaddd %1, %0, %0" : "+v"(sum), "+v"(a) : "v"(b));
  return sum;
}
#else
inline I32 dot_quads(I32 sum, U32 a, I32 b) {
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  return sum + (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
inline I32 add_product(I32 sum, I32 a, I32 b) { return sum + a * b; }
#endif

constexpr bool kSumsPairs = false;
constexpr int dot_bits(int /*bits*/, int /*zero_point*/) { return 8; }

template <int Bits>
struct Dot {
  using Codes = U32;
  static Codes prepare(U32 codes) { return codes; }
  static constexpr int kTileSums = 12;
  static constexpr int kDirectRows = INT32_MAX;

  I32 total;
  void start(I32 offset) { total = offset; }
  void add(int /*quad*/, Codes codes, const int8_t* activations) {
    total = dot_quads(total, codes, broadcast_quad(activations));
  }
  I32 finish(I32 /*offset*/) const { return total; }
};

}  // namespace forerun::avx512
