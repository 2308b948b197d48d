// Implements the vector layer for AVX-512 without VNNI. scalar.h defines each operation.
#pragma once

#include "simd/x86_512.h"

namespace forerun::avx512bw {

constexpr int kTilePairs = 24;
constexpr int kDirectPairRows = 11;

// Stops the compiler from regrouping a sum, which spills every product.
inline I32 in_order(I32 sum) {
#if defined(__AVX512BW__)
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

inline I32 multiply_bytes(U32 codes, const int8_t* activations) {
  return (I32)_mm512_maddubs_epi16((__m512i)codes, (__m512i)broadcast_quad(activations));
}
inline I32 add_pairs(I32 a, I32 b) {
  return in_order((I32)_mm512_add_epi16((__m512i)a, (__m512i)b));
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  return in_order(sum + (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b));
}
inline I32 add_product(I32 sum, I32 a, I32 b) { return sum + a * b; }

}  // namespace forerun::avx512bw

#include "simd/pair_sums.h"
