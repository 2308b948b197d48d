// Implements the vector layer for AVX-512 with VNNI. scalar.h defines each operation.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace forerun::avx512 {

constexpr int kLanes = 16;
using F32 = float __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));

constexpr int kFloatRows = 8;
constexpr int kDotRows = 6;
// These were measured on Zen 4, where fetching far ahead into the first level loses a quarter.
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

inline I32 dot_pairs(I32 a, I32 b) { return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

inline bool any(I32 mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
inline int32_t sum_lanes(I32 values) { return _mm512_reduce_add_epi32((__m512i)values); }
inline int32_t max_lanes(I32 values) { return _mm512_reduce_max_epi32((__m512i)values); }

template <int Bits>
struct Dot {
  using Codes = U32;
  static Codes prepare(U32 codes) { return codes; }
  static constexpr int kTileSums = 12;

  I32 total;
  void start(I32 offset) { total = offset; }
  void add(int /*quad*/, Codes codes, const int8_t* activations) {
    int32_t quad;
    std::memcpy(&quad, activations, sizeof quad);
    I32 sum = total;
#if defined(__AVX512VNNI__) && !defined(__clang__)
    // Around the intrinsic, GCC copies the accumulator to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(I32{} + quad));
#else
    sum = (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)(I32{} + quad));
#endif
    total = sum;
  }
  I32 finish(I32 /*offset*/) const { return total; }
};

}  // namespace forerun::avx512
