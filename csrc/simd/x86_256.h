// Defines what the vector layers for AVX2 and AVX-VNNI share. Both have FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace forerun::FORERUN_ISA {

constexpr int kLanes = 8;
using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));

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

inline I32 load_i8(const void* source) {
  return (I32)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source)));
}

inline I32 load_i8_pairs(const uint8_t* first, const uint8_t* second) {
  const auto row = [](const void* bytes) { return _mm_loadl_epi64((const __m128i*)bytes); };
  return (I32)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(row(first), row(second)));
}

inline void store_i8(int8_t* target, I32 values) {
  const __m128i words = _mm_packs_epi32(low_half(values), high_half(values));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packs_epi16(words, words));
}

inline U32 look_up(U32 table, U32 codes) {
  return (U32)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

// Reads aligned pairs of entries, so that no read goes past the table.
template <int Size>
FORERUN_INLINE U32 look_up_pairs(const uint16_t* table, U32 indices) {
  const auto entries = [&](U32 own) FORERUN_ALWAYS {
    const int* pairs = reinterpret_cast<const int*>(table);
    return (U32)_mm256_i32gather_epi32(pairs, (__m256i)(own >> 1), 4) >> (own & 1) * 16;
  };
  return (entries(indices & 0xffff) & 0xffff) | entries(indices >> 16) << 16;
}

// Broadcasts and blends take less time than the gather instruction does.
FORERUN_INLINE void look_up_words(const uint16_t* table, U32 indices, U32 (&words)[2]) {
  const auto word = [&](size_t index) FORERUN_ALWAYS {
    int32_t found;
    std::memcpy(&found, table + 2 * index, sizeof found);
    return _mm256_set1_epi32(found);
  };
  const auto two_lanes = [&](uint64_t four, __m256i(&found)[2]) FORERUN_ALWAYS {
    const uint32_t first = uint32_t(four), second = uint32_t(four >> 32);
    found[0] = _mm256_blend_epi32(word(first & 0xffff), word(second & 0xffff), 0xaa);
    found[1] = _mm256_blend_epi32(word(first >> 16), word(second >> 16), 0xaa);
    asm volatile("" : "+x"(found[0]), "+x"(found[1]));  // GCC would spill indices, and load late.
  };
  const auto four_lanes = [&](__m128i eight, __m256i(&found)[2]) FORERUN_ALWAYS {
    __m256i later[2];
    two_lanes(_mm_cvtsi128_si64(eight), found);
    two_lanes(_mm_extract_epi64(eight, 1), later);
    for (int i = 0; i < 2; ++i) found[i] = _mm256_blend_epi32(found[i], later[i], 0xcc);
  };
  __m256i low[2], high[2];
  four_lanes(low_half((I32)indices), low);
  four_lanes(high_half((I32)indices), high);
  for (int i = 0; i < 2; ++i) words[i] = (U32)_mm256_blend_epi32(low[i], high[i], 0xf0);
}

inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  sum += (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm volatile("" : "+x"(sum));  // Stops GCC from regrouping the sums, which spills them.
  return sum;
}

inline I32 add_product(I32 sum, I32 a, I32 b) { return sum + a * b; }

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

}  // namespace forerun::FORERUN_ISA
