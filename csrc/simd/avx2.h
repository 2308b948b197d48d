// The vector layer for AVX2. scalar.h defines each operation.
#pragma once

#include "simd/x86_256.h"

namespace forerun::avx2 {

constexpr int kFloatRows = 4;
constexpr int kDotRows = 4;
constexpr int kDotVectors = 1;

inline I32 widen_pairs(__m256i pairs) {
  return (I32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

template <int Bits>
struct Dot {
  using Codes = __m256i;
  static Codes prepare(U32 codes) { return (__m256i)codes; }

  // Each quad adds two products of up to (2^Bits - 1) * 127 to an int16.
  static constexpr int kQuadsPerWidening = 128 >> Bits;

  I32 total;
  __m256i pairs;
  void start(int32_t offset) {
    total = I32{} + offset;
    pairs = _mm256_setzero_si256();
  }
  void add(int quad, Codes codes, const int8_t* activations) {
    const __m256i products = _mm256_maddubs_epi16(codes, broadcast_quad(activations));
    if (quad % kQuadsPerWidening != 0) {
      pairs = _mm256_add_epi16(pairs, products);
    } else {
      if (quad > 0) total += widen_pairs(pairs);
      pairs = products;
    }
    asm("" : "+x"(pairs));  // Stops GCC from regrouping the sum, which spills every product.
  }
  I32 finish() const { return total + widen_pairs(pairs); }
};

// Two full 8-bit products overflow an int16, so the weight's sign moves to the activation.
// That takes the zero point (128) off directly, and the offset is not needed.
template <>
struct Dot<8> {
  struct Codes {
    __m256i magnitudes, signs;
  };
  static Codes prepare(U32 codes) {
    const __m256i centred = (__m256i)(codes ^ 0x80808080);
    return {_mm256_abs_epi8(centred), centred};
  }

  I32 total;
  void start(int32_t /*offset*/) { total = I32{}; }
  void add(int /*quad*/, const Codes& codes, const int8_t* activations) {
    const __m256i flipped = _mm256_sign_epi8(broadcast_quad(activations), codes.signs);
    total += widen_pairs(_mm256_maddubs_epi16(codes.magnitudes, flipped));
    asm("" : "+x"(total));
  }
  I32 finish() const { return total; }
};

}  // namespace forerun::avx2
