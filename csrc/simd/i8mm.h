// Adds Arm's int8 matrix instruction to the layer of neon.h, for products of several rows.
#pragma once

#include "simd/neon.h"

namespace forerun::i8mm {

// Sums two quads of two rows and two channels in one instruction. An odd row is its own partner.
template <int Bits, int Rows, int Vectors>
struct DotTile<Bits, Rows, Vectors, std::enable_if_t<(Rows > 1)>> {
  static constexpr int kPairs = (Rows + 1) / 2;
  int8x16_t waiting[Vectors];          // the codes of an even step
  int32x4_t sums[kPairs][Vectors][2];  // for each half of a vector's channels, [row][channel]

  template <class Activations, class Offset>
  FORERUN_INLINE void add(int step, const int8x16_t (&codes)[Vectors], Activations activations,
                          Offset /*offset*/) {
    FORERUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (step % 2 == 0) {
        waiting[v] = codes[v];
        continue;
      }
      const int32x4_t even = (int32x4_t)waiting[v], odd = (int32x4_t)codes[v];
      const int32x4_t channels[] = {vzip1q_s32(even, odd), vzip2q_s32(even, odd)};
      FORERUN_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        const int row = i / 2 * 2, partner = row + 1 < Rows ? row + 1 : row;
        const int8x16_t rows =
            vcombine_s8(vld1_s8(activations(row) - 4), vld1_s8(activations(partner) - 4));
        int32x4_t& sum = sums[i / 2][v][i % 2];
        sum = vmmlaq_s32(step == 1 ? vdupq_n_s32(0) : sum, rows, (int8x16_t)channels[i % 2]);
      }
    }
  }

  FORERUN_INLINE I32 finish(int row, int v, I32 offset) const {
    const int64x2_t low = (int64x2_t)sums[row / 2][v][0], high = (int64x2_t)sums[row / 2][v][1];
    const I32 total = (I32)(row % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
    return Bits == 8 ? total : total + offset;
  }
};

}  // namespace forerun::i8mm
