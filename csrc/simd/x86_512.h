// Defines what the vector layers for AVX-512 share, with and without VNNI.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace forerun::FORERUN_ISA {

constexpr int kLanes = 16;
using F32 = float __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));

constexpr int kFloatRows = 8;
constexpr int kDotRows = 6;
// These were measured on Zen 4. kernels/prefetch.h has what differs on Zen 5.
constexpr int kRuns = 2;
constexpr int kPrefetchDistance = 3072;
constexpr int kPrefetchLocality = 2;

inline F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

inline F32 load_f16(const void* source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
}

inline void store_f16(void* target, F32 values) {
  _mm256_storeu_si256(static_cast<__m256i*>(target),
                      _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline I32 load_i8(const void* source) {
  return (I32)_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}

inline void store_i8(int8_t* target, I32 values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm512_cvtepi32_epi8((__m512i)values));
}

inline U32 look_up(U32 table, U32 codes) {
  return (U32)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

// One permutation covers 64 entries, and the higher bits of an index choose among those.
template <int Size>
FORERUN_INLINE U32 look_up_pairs(const uint16_t* table, U32 indices) {
  const __m512i words = (__m512i)indices;
  if constexpr (Size == 64) {
    return (U32)_mm512_permutex2var_epi16(_mm512_loadu_si512(table), words,
                                          _mm512_loadu_si512(table + 32));
  } else {
    return (U32)_mm512_mask_blend_epi16(
        _mm512_test_epi16_mask(words, _mm512_set1_epi16(Size / 2)),
        (__m512i)look_up_pairs<Size / 2>(table, indices),
        (__m512i)look_up_pairs<Size / 2>(table + Size / 2, indices));
  }
}

inline void look_up_words(const uint16_t* table, U32 indices, U32 (&words)[2]) {
  words[0] = (U32)_mm512_i32gather_epi32((__m512i)(indices & 0xffff), table, 4);
  words[1] = (U32)_mm512_i32gather_epi32((__m512i)(indices >> 16), table, 4);
}

inline bool any(I32 mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
inline int32_t sum_lanes(I32 values) { return _mm512_reduce_add_epi32((__m512i)values); }
inline int32_t max_lanes(I32 values) { return _mm512_reduce_max_epi32((__m512i)values); }

inline I32 broadcast_quad(const int8_t* activations) {
  int32_t quad;
  std::memcpy(&quad, activations, sizeof quad);
  return I32{} + quad;
}

}  // namespace forerun::FORERUN_ISA
