// Products of block-quantized weights and int8 activations. A lane is a channel. Sums inside a
// group are exact integers, and groups are added in order.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/stage.h"

namespace forerun::FORERUN_ISA {

// The parameters are those of Scheme in quantization/blocks.py, and formats.py has the layout.
template <int Bits, int ZeroPoint, int UnitBlocks = 1>
struct IntegerProduct {
  static constexpr bool kHasMinimum = ZeroPoint == 0, kHasFactors = UnitBlocks > 1;
  static constexpr int kGroups = kHasFactors && !kHasMinimum ? 2 : 1;  // of a block, a scale each
  static constexpr int kQuads = kBlockValues / 4, kGroupQuads = kQuads / kGroups;
  static constexpr int kLineBytes = 4 * kPanelChannels;
  static constexpr int kScaleBytes = (kHasMinimum ? 4 : 2) * kPanelChannels;
  static constexpr int kHeaderBytes = kScaleBytes + UnitBlocks / 2 * kLineBytes;
  static constexpr int kUnitBytes = kHeaderBytes + UnitBlocks * Bits * kLineBytes;
  using Codes = typename Dot<Bits>::Codes;

  // One block of one vector of channels.
  struct Place {
    const uint8_t* unit;
    int block, channel;

    FORERUN_INLINE U32 line(int index) const {
      return load<U32>(unit + kHeaderBytes + (block * Bits + index) * kLineBytes + 4 * channel);
    }
    FORERUN_INLINE U32 codes(int quad) const {
      if constexpr (Bits == 8) return line(quad);
      const U32 low = line(quad % 4) >> (quad / 4 * 4) & 0x0f0f0f0f;
      if constexpr (Bits == 4) return low;
      const int shift = quad * (Bits - 4) % 8;
      const U32 high = line(4 + quad * (Bits - 4) / 8);
      constexpr uint32_t kMask = Bits == 5 ? 0x10101010 : 0x30303030;
      return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & kMask);
    }
    // 0 is the scale. 1 is the minimum, or the second half's scale.
    FORERUN_INLINE F32 scale(int which) const {
      const F32 shared =
          load_f16(unit + 2 * ((kHasMinimum ? which * kPanelChannels : 0) + channel));
      if constexpr (!kHasFactors) return shared;
      const U32 factors = load<U32>(unit + kScaleBytes + block / 2 * kLineBytes + 4 * channel);
      return shared * to_float((I32)(factors << (24 - block % 2 * 16 - which * 8)) >> 24);
    }
  };

  struct Unpacked {
    Codes codes[kQuads][kDotVectors];
    F32 scales[2][kDotVectors];
  };

  template <int Rows>
  static FORERUN_INLINE void add_rows(const Unpacked& weights, const Int8Block* inputs,
                                      float* sums) {
    FORERUN_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Dot<Bits> dots[Rows][kDotVectors];
      FORERUN_UNROLL
      for (int step = 0; step < kGroupQuads; ++step) {
        const int quad = group * kGroupQuads + step;
        FORERUN_UNROLL
        for (int i = 0; i < Rows * kDotVectors; ++i) {
          const int row = i / kDotVectors, v = i % kDotVectors;
          if (step == 0) dots[row][v].start(kHasMinimum ? 0 : inputs[row].offsets[group]);
          dots[row][v].add(step, weights.codes[quad][v], inputs[row].codes + 4 * quad);
        }
      }
      FORERUN_UNROLL
      for (int i = 0; i < Rows * kDotVectors; ++i) {
        const int row = i / kDotVectors, v = i % kDotVectors;
        float* place = sums + row * kPanelChannels + v * kLanes;
        const F32 dot = to_float(dots[row][v].finish()) * inputs[row].scale;
        F32 sum = fma(dot, weights.scales[group][v], load(place));
        if constexpr (kHasMinimum) sum = fma(splat(inputs[row].total), weights.scales[1][v], sum);
        store(place, sum);
      }
    }
  }

  // Each weight is unpacked once for all rows: whole groups of kDotRows, then `Rest` more.
  template <int Rest>
  static FORERUN_INLINE void add_block(const uint8_t* unit, int block, const Int8Block* inputs,
                                       int rows, PanelSums& sums) {
    constexpr int kShare = int(round_up(kUnitBytes / UnitBlocks, kCacheLine));
    prefetch_ahead<kShare>(unit + block * kShare);
    for (int channel = 0; channel < kPanelChannels; channel += kDotVectors * kLanes) {
      Unpacked weights;
      FORERUN_UNROLL
      for (int v = 0; v < kDotVectors; ++v) {
        const Place place = {unit, block, channel + v * kLanes};
        weights.scales[0][v] = place.scale(0);
        if constexpr (kHasMinimum || kHasFactors) weights.scales[1][v] = place.scale(1);
        FORERUN_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          weights.codes[quad][v] = Dot<Bits>::prepare(place.codes(quad));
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
    for (unsigned block = 0; block < unsigned(group.blocks); ++block, inputs += rows) {
      const int64_t offset = int64_t(block / UnitBlocks) * kUnitBytes;
      for (int i = 0; i < group.count; ++i) {
        add_block<Rest>(group.panels[i] + offset, block % UnitBlocks, inputs, rows, sums[i]);
      }
    }
  }

  static void multiply(const PanelGroup& group, const void* tile, int rows, PanelSums* sums) {
    with_constant<kDotRows>((rows - 1) % kDotRows + 1, [&](auto rest) {
      multiply_rows<rest>(group, static_cast<const Int8Block*>(tile), rows, sums);
    });
  }

  static void decode(const uint8_t* panel, int channel, int blocks, float* values) {
    const int lane = channel % kLanes;
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* unit = panel + int64_t(block / UnitBlocks) * kUnitBytes;
      const Place place = {unit, block % UnitBlocks, channel - lane};
      for (int quad = 0; quad < kQuads; ++quad) {
        const float scale = place.scale(quad / kGroupQuads)[lane];
        const uint32_t codes = place.codes(quad)[lane];
        for (int k = 0; k < 4; ++k, ++values) {
          *values = scale * float(int(codes >> 8 * k & 255) - ZeroPoint);
          if constexpr (kHasMinimum) *values += place.scale(1)[lane];
        }
      }
    }
  }

  static constexpr Format format(const char* name) {
    const int64_t encoding = kGroups == 2 ? Encoding::kStagedHalves : Encoding::kStagedInt8;
    return {name, encoding, ZeroPoint, UnitBlocks, kUnitBytes, multiply, decode};
  }
};

}  // namespace forerun::FORERUN_ISA
