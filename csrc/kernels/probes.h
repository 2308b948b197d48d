// Defines probes of what the hardware can do at best, for benchmarks to be measured against.
#pragma once

#include "kernels/api.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

inline uint32_t read_memory(const uint8_t* data, size_t bytes, int streams, bool prefetch) {
  const size_t length = bytes / streams / kCacheLine * kCacheLine;
  U32 checksum = {};
  for (size_t offset = 0; offset < length; offset += kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * length + offset;
      if (prefetch) prefetch_lines(line + kPrefetchDistance, 0, 1);
      for (int i = 0; i < kCacheLine; i += sizeof checksum) checksum ^= load<U32>(line + i);
    }
  }
  return uint32_t(max_lanes((I32)checksum));
}

// This many rows give enough independent sums to fill the pipelines, and still fit the registers.
constexpr int kProbeRows = kLanes == 8 ? 5 : 9;

// Calls step(row, vector, operands) for each sum, `rounds` times. The compiler must take the
// operands for new in each round. Returns the number of calls.
template <int Vectors, class Step>
FORERUN_INLINE int64_t repeat(int64_t rounds, const int8_t* operands, Step step) {
  for (int64_t round = 0; round < rounds; ++round) {
    asm volatile("" : "+r"(operands));
    FORERUN_UNROLL
    for (int i = 0; i < kProbeRows * Vectors; ++i) {
      step(i / Vectors, i % Vectors, operands + i / Vectors * 16);
    }
  }
  return rounds * kProbeRows * Vectors;
}

// Only multiplies and adds, and returns how often. No weight is loaded, unpacked, widened or
// scaled.
template <int Bits>
int64_t integer_products(int64_t rounds, const int8_t* zeros, I32& checksum) {
  using Codes = typename Dot<Bits>::Codes;
  constexpr int kVectors = 2 * sizeof(U32) / sizeof(Codes);
  Dot<Bits> dots[kProbeRows][kVectors] = {};
  const Codes codes[] = {Dot<Bits>::prepare(load<U32>(zeros)),
                         Dot<Bits>::prepare(load<U32>(zeros + 4))};
  const int64_t steps = repeat<kVectors>(
      rounds, zeros,
      [&](int row, int v, const int8_t* operands) { dots[row][v].add(1, codes[v], operands + 4); });
  FORERUN_UNROLL
  for (int i = 0; i < kProbeRows * kVectors; ++i)
    checksum += dots[i / kVectors][i % kVectors].finish(I32{});
  return steps * 4 * kLanes;
}

inline int64_t float_products(int64_t rounds, const int8_t* zeros, I32& checksum) {
  F32 sums[kProbeRows][2] = {};
  const F32 weights[] = {load(zeros), load(zeros + 4)};
  const int64_t steps = repeat<2>(rounds, zeros, [&](int row, int v, const int8_t* operands) {
    sums[row][v] = fma(weights[v], splat(load<float>(operands)), sums[row][v]);
  });
  FORERUN_UNROLL
  for (auto& row : sums) checksum += (I32)(row[0] + row[1]);
  return steps * kLanes;
}

inline int64_t multiply_adds(int bits, int64_t rounds) {
  alignas(kCacheLine) static const int8_t kZeros[16 * kProbeRows + kCacheLine] = {};
  const int8_t* zeros = kZeros;
  asm volatile("" : "+r"(zeros));
  I32 checksum = {};
  const int64_t count = bits > 8    ? float_products(rounds, zeros, checksum)
                        : bits == 8 ? integer_products<8>(rounds, zeros, checksum)
                                    : integer_products<4>(rounds, zeros, checksum);
  return count + sum_lanes(checksum);
}

}  // namespace forerun::FORERUN_ISA
