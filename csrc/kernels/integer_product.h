// Products of block-quantized weights and int8 activations. A lane is a channel. Sums inside a
// block are exact integers, and blocks are added in order.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/stage.h"

namespace forerun::FORERUN_ISA {

// weight = scale * (code - ZeroPoint). One block of a panel is
//   float16 scales [channel]
//   uint8 codes [line][channel][4 consecutive inputs]
// With 8 bits a line is a quad. With 4, line i holds quad i in its low nibbles and i + 4 above.
template <int Bits, int ZeroPoint>
struct IntegerProduct {
  static constexpr int kQuads = kBlockValues / 4;
  static constexpr int kScaleBytes = 2 * kPanelChannels;
  static constexpr int kLineBytes = 4 * kPanelChannels;
  static constexpr int kBlockBytes = kScaleBytes + Bits * kLineBytes;
  using Codes = typename Dot<Bits>::Codes;

  static FORERUN_INLINE U32 unpack(const uint8_t* block, int quad, int channel) {
    const uint8_t* lines = block + kScaleBytes + 4 * channel;
    if constexpr (Bits == 8) return load<U32>(lines + quad * kLineBytes);
    return load<U32>(lines + quad % 4 * kLineBytes) >> (quad / 4 * 4) & 0x0f0f0f0f;
  }

  struct Unpacked {
    Codes codes[kQuads][kDotVectors];
    F32 scales[kDotVectors];
  };

  template <int Rows>
  static FORERUN_INLINE void add_rows(const Unpacked& weights, const Int8Block* inputs,
                                      float* sums) {
    Dot<Bits> dots[Rows][kDotVectors];
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      FORERUN_UNROLL
      for (int i = 0; i < Rows * kDotVectors; ++i) {
        const int row = i / kDotVectors, v = i % kDotVectors;
        if (quad == 0) dots[row][v].start(inputs[row].offset);
        dots[row][v].add(quad, weights.codes[quad][v], inputs[row].codes + 4 * quad);
      }
    }
    FORERUN_UNROLL
    for (int i = 0; i < Rows * kDotVectors; ++i) {
      const int row = i / kDotVectors, v = i % kDotVectors;
      float* sum = sums + row * kPanelChannels + v * kLanes;
      const F32 dot = to_float(dots[row][v].finish()) * inputs[row].scale;
      store(sum, fma(dot, weights.scales[v], load(sum)));
    }
  }

  // Each weight is unpacked once for all rows: whole groups of kDotRows, then `Rest` more.
  template <int Rest>
  static FORERUN_INLINE void add_block(const uint8_t* block, const Int8Block* inputs, int rows,
                                       PanelSums& sums) {
    prefetch_ahead<kBlockBytes>(block);
    for (int channel = 0; channel < kPanelChannels; channel += kDotVectors * kLanes) {
      Unpacked weights;
      FORERUN_UNROLL
      for (int v = 0; v < kDotVectors; ++v) {
        weights.scales[v] = load_f16(block + 2 * (channel + v * kLanes));
        FORERUN_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          weights.codes[quad][v] = Dot<Bits>::prepare(unpack(block, quad, channel + v * kLanes));
        }
      }
      int row = 0;
      for (; row < rows - Rest; row += kDotRows) {
        add_rows<kDotRows>(weights, inputs + row, sums[row] + channel);
      }
      add_rows<Rest>(weights, inputs + row, sums[row] + channel);
    }
  }

  template <int Rest>
  static void multiply_rows(const PanelGroup& group, const Int8Block* inputs, int rows,
                            PanelSums* sums) {
    for (int64_t block = 0; block < group.blocks; ++block, inputs += rows) {
      for (int i = 0; i < group.count; ++i) {
        add_block<Rest>(group.panels[i] + block * kBlockBytes, inputs, rows, sums[i]);
      }
    }
  }

  static void multiply(const PanelGroup& group, const void* tile, int rows, PanelSums* sums) {
    with_constant<kDotRows>((rows - 1) % kDotRows + 1, [&](auto rest) {
      multiply_rows<rest>(group, static_cast<const Int8Block*>(tile), rows, sums);
    });
  }

  static void decode(const uint8_t* block, int channel, int blocks, float* values) {
    const int lane = channel % kLanes;
    for (; blocks > 0; --blocks, block += kBlockBytes) {
      const float scale = load_f16(block + 2 * (channel - lane))[lane];
      for (int quad = 0; quad < kQuads; ++quad) {
        const uint32_t codes = unpack(block, quad, channel - lane)[lane];
        for (int k = 0; k < 4; ++k)
          *values++ = scale * float(int(codes >> 8 * k & 255) - ZeroPoint);
      }
    }
  }

  static constexpr Format format(const char* name) {
    return {name, Encoding::kStagedInt8, ZeroPoint, kBlockBytes, multiply, decode};
  }
};

}  // namespace forerun::FORERUN_ISA
