// Multiplies float weights in float32 FMA, since the float matrix units round in their own way.
// kernels/float_product.h has the layouts, and the order of the sums.
#pragma once

#include "gpu/pieces.h"

namespace forerun::gpu {

// Holds the weights of two consecutive inputs, each for `Size` channels.
template <int Size>
struct Pair {
  Array<float, Size> inputs[2];
};

// Each of these reads a pair, from `channel` on.
struct Float32Weights {
  static constexpr int kPairBytes = 8 * kPanelChannels;
  template <int Size, class Piece>
  static FORERUN_INLINE Pair<Size> read(const Piece& piece, int pair, int channel) {
    const int first = pair * kPairBytes;
    return {{piece.template at<Array<float, Size>>(first, 4 * channel),
             piece.template at<Array<float, Size>>(first + kPairBytes / 2, 4 * channel)}};
  }
};

struct Float16Weights {
  static constexpr int kPairBytes = 4 * kPanelChannels;
  template <int Size, class Piece>
  static FORERUN_INLINE Pair<Size> read(const Piece& piece, int pair, int channel) {
    Pair<Size> weights;
    unrolled<2>([&](int i) {
      const auto halves =
          piece.template at<Array<uint16_t, Size>>((2 * pair + i) * kPairBytes / 2, 2 * channel);
      unrolled<Size>([&](int c) { weights.inputs[i][c] = from_half(halves[c]); });
    });
    return weights;
  }
};

struct Bfloat16Weights {
  static constexpr int kPairBytes = 4 * kPanelChannels;
  template <int Size, class Piece>
  static FORERUN_INLINE Pair<Size> read(const Piece& piece, int pair, int channel) {
    const auto words = piece.template at<Array<uint32_t, Size>>(pair * kPairBytes, 4 * channel);
    Pair<Size> weights;
    unrolled<Size>([&](int c) {
      weights.inputs[0][c] = bit_cast<float>(words[c] << 16);
      weights.inputs[1][c] = bit_cast<float>(words[c] & 0xffff0000);
    });
    return weights;
  }
};

// Holds the kernels of a float format. IntegerFormat says what each does.
template <class Weights>
struct FloatFormat {
  static constexpr int kBlocks = 1, kInputBytes = kBlockValues * sizeof(float);
  static constexpr int kUnitBytes = kBlockValues / 2 * Weights::kPairBytes;
  using Quad = Array<float, 4>;

  template <int Most, int Tiles>
  static FORERUN_HOT void add(const CopiedPiece& piece, int blocks, const LaneRows& rows,
                              const uint16_t* /*grid*/, LaneSums<Tiles>& sums) {
    constexpr int kInputs = kSwizzleBytes / (2 * kPanelChannels);
    FORERUN_NO_UNROLL
    for (int first = 0; first < blocks * kBlockValues; first += kInputs) {
      const CopiedPiece part = {piece.start + first * (kUnitBytes / kBlockValues)};
      unrolled<kInputs / 4>([&](int quad) {
        Pair<kLaneChannels> pairs[2];
        unrolled<2>([&](int k) {
          pairs[k] =
              Weights::template read<kLaneChannels>(part, 2 * quad + k, rows.g * kLaneChannels);
        });
        unrolled<2 * Tiles>([&](int i) {
          const uint8_t* row = rows.pair[i % 2] + i / 2 * rows.tile_bytes;
          const Quad inputs = load<Quad>(row + (first + 4 * quad) * sizeof(float));
          unrolled<4 * kLaneChannels>([&](int j) {
            float& sum = sums.values[i / 2][i % 2][j % 4];
            sum = fma(pairs[j / 8].inputs[j / 4 % 2][j % 4], inputs[j / 4], sum);
          });
        });
      });
    }
  }

  // Few rows would leave most of a tile idle, so here a lane is a channel.
  template <int Most>
  static FORERUN_HOT void add_few(const CopiedPiece& piece, int blocks, const uint8_t* inputs,
                                  int stride, int rows, const uint16_t* /*grid*/, bool opens,
                                  uint32_t lane, float* sums) {
    FORERUN_NO_UNROLL
    for (int block = 0; block < blocks; ++block, opens = false) {
      const CopiedPiece part = {piece.start + block * kUnitBytes};
      Pair<1> pairs[kBlockValues / 2];
      unrolled<kBlockValues / 2>(
          [&](int i) { pairs[i] = Weights::template read<1>(part, i, lane); });
      FORERUN_NO_UNROLL
      for (int row = 0; row < rows; ++row) {
        const auto own =
            load<Array<float, kBlockValues>>(inputs + row * stride + block * kInputBytes);
        float* place = sums + row * kPanelChannels + lane;
        float sum = opens ? 0 : *place;
        unrolled<kBlockValues>(
            [&](int i) { sum = fma(pairs[i / 2].inputs[i % 2][0], own[i], sum); });
        *place = sum;
      }
    }
  }

  static FORERUN_INLINE void decode(const uint8_t* panel, int channel, int blocks,
                                    const uint16_t* /*grid*/, float* values) {
    fill_each(values, blocks * kBlockValues, [&](int i) {
      const StoredPiece piece = {panel + int64_t(i / kBlockValues) * kUnitBytes};
      const Pair<1> pair = Weights::template read<1>(piece, i % kBlockValues / 2, channel);
      return i % 2 ? pair.inputs[1][0] : pair.inputs[0][0];
    });
  }
};

}  // namespace forerun::gpu
