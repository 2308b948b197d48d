// Implements the vector layer for AVX-VNNI. scalar.h defines each operation.
#pragma once

#include "simd/x86_256.h"

namespace forerun::avxvnni {

constexpr int kFloatRows = 4;
constexpr int kDotRows = 4;
constexpr int kRuns = 4;
constexpr int kPrefetchDistance = 512;
constexpr int kPrefetchLocality = 3;

constexpr bool kSumsPairs = false;
constexpr int dot_bits(int /*bits*/, int /*zero_point*/) { return 8; }

template <int Bits>
struct Dot {
  using Codes = __m256i;
  static Codes prepare(U32 codes) { return (__m256i)codes; }
  static constexpr int kTileSums = 8;
  static constexpr int kDirectRows = kDotRows;

  I32 total;
  void start(I32 offset) { total = offset; }
  void add(int /*quad*/, Codes codes, const int8_t* activations) {
    total = (I32)_mm256_dpbusd_avx_epi32((__m256i)total, codes, broadcast_quad(activations));
  }
  I32 finish(I32 /*offset*/) const { return total; }
};

}  // namespace forerun::avxvnni
