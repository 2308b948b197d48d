// Multiplies float weights in float32 FMA, since the float matrix units round in their own way.
// kernels/float_product.h has the layouts, and the order of the sums.
#pragma once

#include "gpu/pieces.h"

namespace forerun::gpu {

// Each of these reads one input's weights for `Size` channels, from `channel` on.
struct Float32Weights {
  static constexpr int kValueBytes = 4;
  template <int Size, class Piece>
  static FORERUN_INLINE Array<float, Size> read(const Piece& piece, int input, int channel) {
    return piece.template at<Array<float, Size>>(4 * input * kPanelChannels, 4 * channel);
  }
};

struct Float16Weights {
  static constexpr int kValueBytes = 2;
  template <int Size, class Piece>
  static FORERUN_INLINE Array<float, Size> read(const Piece& piece, int input, int channel) {
    const auto halves =
        piece.template at<Array<uint16_t, Size>>(2 * input * kPanelChannels, 2 * channel);
    Array<float, Size> weights;
    unrolled<Size>([&](int c) { weights[c] = from_half(halves[c]); });
    return weights;
  }
};

struct Bfloat16Weights {
  static constexpr int kValueBytes = 2;
  template <int Size, class Piece>
  static FORERUN_INLINE Array<float, Size> read(const Piece& piece, int input, int channel) {
    const auto pairs =
        piece.template at<Array<uint32_t, Size>>(input / 2 * 4 * kPanelChannels, 4 * channel);
    Array<float, Size> weights;
    unrolled<Size>([&](int c) {
      weights[c] = bit_cast<float>(input % 2 ? pairs[c] & 0xffff0000 : pairs[c] << 16);
    });
    return weights;
  }
};

// Holds the kernels of a float format. IntegerFormat says what each does.
template <class Weights>
struct FloatFormat {
  static constexpr int kBlocks = 1, kInputBytes = kBlockValues * sizeof(float);
  static constexpr int kUnitBytes = kBlockValues * kPanelChannels * Weights::kValueBytes;
  using Quad = Array<float, 4>;

  template <int Most, int Tiles>
  static FORERUN_INLINE void add(const CopiedPiece& piece, int blocks, const LaneRows& rows,
                                 const uint16_t* /*grid*/, LaneSums<Tiles>& sums) {
    constexpr int kInputs = kSwizzleBytes / (2 * kPanelChannels);
    FORERUN_NO_UNROLL
    for (int first = 0; first < blocks * kBlockValues; first += kInputs) {
      const CopiedPiece part = {piece.start + first * (kUnitBytes / kBlockValues)};
      unrolled<kInputs / 4>([&](int quad) {
        Quad weights[4];
        unrolled<4>([&](int k) {
          weights[k] = Weights::template read<kLaneChannels>(part, 4 * quad + k,
                                                             lane_index() / 4 * kLaneChannels);
        });
        unrolled<2 * Tiles>([&](int i) {
          const uint8_t* row = rows.pair[i % 2] + i / 2 * rows.tile_bytes;
          const Quad inputs = load<Quad>(row + (first + 4 * quad) * sizeof(float));
          unrolled<4 * kLaneChannels>([&](int j) {
            float& sum = sums.values[i / 2][i % 2][j % 4];
            sum = fma(weights[j / 4][j % 4], inputs[j / 4], sum);
          });
        });
      });
    }
  }

  // Few rows would leave most of a tile idle, so here a lane is a channel.
  template <int Most>
  static FORERUN_INLINE void add_few(const CopiedPiece& piece, int blocks, const uint8_t* inputs,
                                     int stride, int rows, const uint16_t* /*grid*/, bool opens,
                                     float* sums) {
    FORERUN_NO_UNROLL
    for (int block = 0; block < blocks; ++block, opens = false) {
      const CopiedPiece part = {piece.start + block * kUnitBytes};
      float weights[kBlockValues];
      unrolled<kBlockValues>(
          [&](int i) { weights[i] = Weights::template read<1>(part, i, lane_index())[0]; });
      FORERUN_NO_UNROLL
      for (int row = 0; row < rows; ++row) {
        const auto own =
            load<Array<float, kBlockValues>>(inputs + row * stride + block * kInputBytes);
        float* place = sums + row * kPanelChannels + lane_index();
        float sum = opens ? 0 : *place;
        unrolled<kBlockValues>([&](int i) { sum = fma(weights[i], own[i], sum); });
        *place = sum;
      }
    }
  }

  static FORERUN_INLINE void decode(const uint8_t* panel, int channel, int blocks,
                                    const uint16_t* /*grid*/, float* values) {
    fill_each(values, blocks * kBlockValues, [&](int i) {
      const StoredPiece piece = {panel + int64_t(i / kBlockValues) * kUnitBytes};
      return Weights::template read<1>(piece, i % kBlockValues, channel)[0];
    });
  }
};

}  // namespace forerun::gpu
