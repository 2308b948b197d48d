// The vector layer for AVX2 with FMA and F16C. scalar.h defines each operation.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace forerun::avx2 {

constexpr int kLanes = 8;
using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));

constexpr int kFloatRows = 4;
constexpr int kDotRows = 4;
constexpr int kDotVectors = 1;

inline F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline F32 load_f16(const void* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}

inline void store_f16(void* target, F32 values) {
  _mm_storeu_si128(static_cast<__m128i*>(target),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline __m128i low_half(I32 values) { return _mm256_castsi256_si128((__m256i)values); }
inline __m128i high_half(I32 values) { return _mm256_extracti128_si256((__m256i)values, 1); }

inline void store_i8(int8_t* target, I32 values) {
  const __m128i words = _mm_packs_epi32(low_half(values), high_half(values));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packs_epi16(words, words));
}

inline bool any(I32 mask) { return _mm256_movemask_ps((__m256)mask) != 0; }

inline int32_t sum_lanes(I32 values) {
  __m128i sum = _mm_add_epi32(low_half(values), high_half(values));
  sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4e));
  return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xb1)));
}

inline int32_t max_lanes(I32 values) {
  __m128i largest = _mm_max_epi32(low_half(values), high_half(values));
  largest = _mm_max_epi32(largest, _mm_shuffle_epi32(largest, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(largest, _mm_shuffle_epi32(largest, 0xb1)));
}

inline __m256i broadcast_quad(const int8_t* activations) {
  int32_t quad;
  std::memcpy(&quad, activations, sizeof quad);
  return _mm256_set1_epi32(quad);
}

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
