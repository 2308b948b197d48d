// Computes products with float weights. A lane is a channel, and its sum runs over the inputs in
// order.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

// These structs read float weights. A panel is a run of pairs: two consecutive inputs' weights for
// all its channels. widen() gives input `half` of a pair, for one vector of channels.
struct Float32Weights {  // [input][channel]
  static constexpr int kPairBytes = 8 * kPanelChannels;
  static F32 widen(const uint8_t* pair, int half, int channel) {
    return load(pair + 4 * (half * kPanelChannels + channel));
  }
};

struct Float16Weights {  // [input][channel]
  static constexpr int kPairBytes = 4 * kPanelChannels;
  static F32 widen(const uint8_t* pair, int half, int channel) {
    return load_f16(pair + 2 * (half * kPanelChannels + channel));
  }
};

struct Bfloat16Weights {  // [channel][input], so that widening is one shift or one mask
  static constexpr int kPairBytes = 4 * kPanelChannels;
  static F32 widen(const uint8_t* pair, int half, int channel) {
    const U32 both = load<U32>(pair + 4 * channel);
    return (F32)(half ? both & 0xffff0000 : both << 16);
  }
};

template <class Weights>
struct FloatProduct {
  static constexpr int kPairs = kBlockValues / 2;
  static constexpr int kBlockBytes = kPairs * Weights::kPairBytes;

  // Adds the pairs [first, first + Pairs) of a block.
  template <int Rows, int Pairs>
  static FORERUN_INLINE void add_pairs(const uint8_t* block, int first, const FloatBlock* inputs,
                                       float (*sums)[kPanelChannels]) {
    // Few rows take more channels, to have enough independent sums in flight.
    constexpr int kVectors = lesser(kPanelChannels / kLanes, 2 * Rows <= kFloatRows ? 4 : 2);
    for (int channel = 0; channel < kPanelChannels; channel += kVectors * kLanes) {
      F32 totals[Rows][kVectors];
      FORERUN_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) {
        totals[i / kVectors][i % kVectors] =
            load(sums[i / kVectors] + channel + i % kVectors * kLanes);
      }
      FORERUN_NO_UNROLL
      for (int index = first; index < first + Pairs; ++index) {
        const uint8_t* pair = block + index * Weights::kPairBytes;
        constexpr int kShare = Weights::kPairBytes * kVectors * kLanes / kPanelChannels;
        const uint8_t* ahead = pair + channel * (Weights::kPairBytes / kPanelChannels) +
                               prefetch_distance(Pairs == kPairs ? kTileRows : Rows);
        prefetch_lines(ahead, 0, divide_up(kShare, kCacheLine));
        FORERUN_UNROLL
        for (int half = 0; half < 2; ++half) {
          FORERUN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const F32 weights = Weights::widen(pair, half, channel + v * kLanes);
            FORERUN_UNROLL
            for (int row = 0; row < Rows; ++row) {
              const F32 input = splat(inputs[row].values[2 * index + half]);
              totals[row][v] = fma(weights, input, totals[row][v]);
            }
          }
        }
      }
      FORERUN_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) {
        store(sums[i / kVectors] + channel + i % kVectors * kLanes,
              totals[i / kVectors][i % kVectors]);
      }
    }
  }

  // Multiplies few rows, which is bound by memory. It moves from panel to panel every few cache
  // lines, to keep all streams going.
  template <int Rows>
  static void stream(const PanelGroup& group, const FloatBlock* inputs, PanelSums* sums) {
    constexpr int kPairsAtOnce = 4;
    for (int64_t block = 0; block < group.blocks; ++block, inputs += Rows) {
      for (int first = 0; first < kPairs; first += kPairsAtOnce) {
        for (int i = 0; i < group.count; ++i) {
          add_pairs<Rows, kPairsAtOnce>(group.panels[i] + block * kBlockBytes, first, inputs,
                                        sums[i]);
        }
      }
    }
  }

  static void multiply(const PanelGroup& group, const void* tile, int rows, PanelSums* sums) {
    const FloatBlock* inputs = static_cast<const FloatBlock*>(tile);
    if (rows <= kFloatRows) {
      return with_constant<kFloatRows>(rows,
                                       [&](auto count) { stream<count>(group, inputs, sums); });
    }
    for (int64_t block = 0; block < group.blocks; ++block, inputs += rows) {
      for (int i = 0; i < group.count; ++i) {
        const uint8_t* weights = group.panels[i] + block * kBlockBytes;
        for (int row = 0; row < rows; row += kFloatRows) {
          with_constant<kFloatRows>(lesser(kFloatRows, rows - row), [&](auto count) {
            add_pairs<count, kPairs>(weights, 0, inputs + row, sums[i] + row);
          });
        }
      }
    }
  }

  static void decode(const uint8_t* panel, int channel, int blocks, float* values) {
    const int lane = channel % kLanes;
    for (int input = 0; input < blocks * kBlockValues; ++input) {
      const uint8_t* pair = panel + int64_t(input / 2) * Weights::kPairBytes;
      values[input] = Weights::widen(pair, input % 2, channel - lane)[lane];
    }
  }

  static constexpr Format format(const char* name) {
    return {name, Encoding::kPackedFloat, 0, 1, kBlockBytes, kRuns, multiply, decode};
  }
};

}  // namespace forerun::FORERUN_ISA
