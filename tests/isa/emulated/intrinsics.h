// Lets the AVX-512 and AVX-VNNI layers run on a CPU that has only AVX2. It is included before all
// else, and gives SIMDe's versions the names of the real intrinsics.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace emulated {

// SIMDe 0.7 lacks these. Each is Intel's definition, over the halves or the lanes.
template <class Whole, class Half>
Whole join(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

inline simde__m512 cvtph_ps(__m256i halves) {
  return join<simde__m512>(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
}

inline simde__m512i cvtepi8_epi32(__m128i bytes) {
  return join<simde__m512i>(_mm256_cvtepi8_epi32(bytes),
                            _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)));
}

template <int Rounding>
__m256i cvtps_ph(simde__m512 values) {
  __m256 halves[2];
  std::memcpy(halves, &values, sizeof values);
  return join<__m256i>(_mm256_cvtps_ph(halves[0], Rounding), _mm256_cvtps_ph(halves[1], Rounding));
}

struct Lanes {
  int32_t all[16];
  explicit Lanes(simde__m512i values) { std::memcpy(all, &values, sizeof all); }
  int32_t sum() const { return std::accumulate(all, all + 16, 0); }
  int32_t largest() const { return *std::max_element(all, all + 16); }
  __m128i low_bytes() const {
    int8_t bytes[16];
    std::copy(all, all + 16, bytes);
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  }
};

inline simde__m512i i32gather_epi32(simde__m512i indices, const void* table, int scale) {
  Lanes lanes(indices);
  for (int32_t& lane : lanes.all)
    std::memcpy(&lane, (const char*)table + scale * lane, sizeof lane);
  return simde_mm512_loadu_si512(lanes.all);
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#undef _mm512_i32gather_epi32
#define __m512i simde__m512i
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_add_epi16 simde_mm512_add_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_loadu_si512 simde_mm512_loadu_si512
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_permutex2var_epi16 simde_mm512_permutex2var_epi16
#define _mm512_test_epi16_mask simde_mm512_test_epi16_mask
#define _mm512_mask_blend_epi16 simde_mm512_mask_blend_epi16
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_movepi32_mask simde_mm512_movepi32_mask
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_i32gather_epi32 emulated::i32gather_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(values, rounding) emulated::cvtps_ph<rounding>(values)
#define _mm512_cvtepi32_epi8(values) emulated::Lanes(values).low_bytes()
#define _mm512_reduce_add_epi32(values) emulated::Lanes(values).sum()
#define _mm512_reduce_max_epi32(values) emulated::Lanes(values).largest()
