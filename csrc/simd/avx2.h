// Implements the vector layer for AVX2. scalar.h defines each operation.
#pragma once

#include "simd/x86_256.h"

namespace forerun::avx2 {

constexpr int kFloatRows = 4;
constexpr int kDotRows = 6;
constexpr int kRuns = 4;
constexpr int kPrefetchDistance = 512;
constexpr int kPrefetchLocality = 3;
constexpr int kTilePairs = 12;
constexpr int kDirectPairRows = 11;

inline I32 multiply_bytes(U32 codes, const int8_t* activations) {
  return (I32)_mm256_maddubs_epi16((__m256i)codes, broadcast_quad(activations));
}

inline I32 add_pairs(I32 a, I32 b) {
  __m256i sum = _mm256_add_epi16((__m256i)a, (__m256i)b);
  asm volatile("" : "+x"(sum));  // Stops GCC from regrouping the sum, which spills every product.
  return (I32)sum;
}

}  // namespace forerun::avx2

#include "simd/pair_sums.h"
