// Implements the vector layer for AVX2. scalar.h defines each operation.
#pragma once

#include "simd/x86_256.h"

namespace forerun::avx2 {

constexpr int kFloatRows = 4;
constexpr int kDotRows = 4;
constexpr int kRuns = 4;
constexpr int kPrefetchDistance = 512;
constexpr int kPrefetchLocality = 3;

inline I32 widen_pairs(__m256i pairs) {
  return (I32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

constexpr int dot_bits(int bits) { return bits < 4 && bits != kEvenBits ? 4 : bits; }

template <int Bits>
struct Dot {
  using Codes = __m256i;
  static Codes prepare(U32 codes) { return (__m256i)codes; }

  static constexpr int kTileSums = 8;
  static constexpr bool kUnpacksFreely = true;
  // Each quad adds two products of up to (2^Bits - 1) * 127 to an int16.
  static constexpr int kQuadsPerWidening = 128 >> Bits;

  I32 total;
  __m256i pairs;
  void start(I32 /*offset*/) {
    total = I32{};
    pairs = _mm256_setzero_si256();
  }
  void add(int quad, Codes codes, const int8_t* activations) {
    const __m256i products = _mm256_maddubs_epi16(codes, broadcast_quad(activations));
    const bool is_first = quad % kQuadsPerWidening == 0;
    if (is_first && quad > 0) total += widen_pairs(pairs);
    __m256i sum = is_first ? products : _mm256_add_epi16(pairs, products);
    asm volatile("" : "+x"(sum));  // Stops GCC from regrouping the sum, which spills every product.
    pairs = sum;
  }
  I32 finish(I32 offset) const { return total + widen_pairs(pairs) + offset; }
};

// Sums halved codes, so that a block needs only one widening, which doubles them again.
template <>
struct Dot<kEvenBits> : Dot<4> {
  static Codes prepare(U32 codes) { return (__m256i)(codes >> 1); }
  I32 finish(I32 offset) const {
    return (I32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(2)) + offset;
  }
};

// Sums 8-bit codes. Two full 8-bit products overflow an int16, so each half of a code has a sum of
// its own. That is as many instructions as moving the sign to the activation, but fewer of them
// multiply.
template <>
struct Dot<8> {
  struct Codes {
    __m256i low, high;
  };
  static Codes prepare(U32 codes) {
    return {(__m256i)(codes & 0x0f0f0f0f), (__m256i)(codes >> 4 & 0x0f0f0f0f)};
  }
  static constexpr int kTileSums = 4;
  static constexpr bool kUnpacksFreely = false;

  Dot<4> low, high;
  void start(I32 offset) {
    low.start(offset);
    high.start(offset);
  }
  void add(int quad, const Codes& codes, const int8_t* activations) {
    low.add(quad, codes.low, activations);
    high.add(quad, codes.high, activations);
  }
  I32 finish(I32 offset) const {
    return low.finish(offset) + (I32)_mm256_madd_epi16(high.pairs, _mm256_set1_epi16(16));
  }
};

}  // namespace forerun::avx2
