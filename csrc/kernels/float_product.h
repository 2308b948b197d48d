// Computes products with float weights. A lane is a channel, and its sum runs over a segment's
// inputs in order.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"
#include "kernels/segments.h"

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
  static constexpr int kPairs = kBlockValues / 2, kSegmentPairs = kSegmentValues / 2;
  static constexpr int kBlockBytes = kPairs * Weights::kPairBytes;
  static constexpr int kSlicePairs =
      (16 << 10) / Weights::kPairBytes;  // to stay in the first cache
  static_assert(kSegmentPairs % kSlicePairs == 0);

  // Few rows take more channels, to have enough independent sums in flight.
  static constexpr int vectors_for(int rows) {
    return lesser(kPanelChannels / kLanes, 2 * rows <= kFloatRows ? 4 : 2);
  }

  // Adds the pairs [begin, end) of a panel that has `pairs` in all. They lie in one segment. It
  // calls between(a pair, a channel) before each.
  template <int Rows, class Between>
  static FORERUN_INLINE void add_pairs(const uint8_t* panel, int64_t begin, int64_t end,
                                       int64_t pairs, const void* const* rows,
                                       float (*sums)[kPanelChannels], Between between) {
    constexpr int kVectors = vectors_for(Rows);
    const float* inputs[Rows];
    FORERUN_UNROLL
    for (int row = 0; row < Rows; ++row) inputs[row] = static_cast<const float*>(rows[row]);
    for (int channel = 0; channel < kPanelChannels; channel += kVectors * kLanes) {
      F32 totals[Rows][kVectors];
      each_sum_of(totals, sums[0] + channel, kResumeSegment);
      FORERUN_NO_UNROLL
      for (int64_t index = begin; index < end; ++index) {
        const uint8_t* pair = panel + index * Weights::kPairBytes;
        between(pair, channel);
        FORERUN_UNROLL
        for (int half = 0; half < 2; ++half) {
          FORERUN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const F32 weights = Weights::widen(pair, half, channel + v * kLanes);
            FORERUN_UNROLL
            for (int row = 0; row < Rows; ++row) {
              totals[row][v] = fma(weights, splat(inputs[row][2 * index + half]), totals[row][v]);
            }
          }
        }
      }
      if (ends_segment<kSegmentPairs>(end, pairs))
        each_sum_of(totals, sums[0] + channel, kCloseSegment);
      each_sum_of(totals, sums[0] + channel, kSuspendSegment);
    }
  }

  // Multiplies few rows, which is bound by memory. It moves from panel to panel every few cache
  // lines, to keep all streams going.
  template <int Rows>
  static void multiply_few(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    constexpr int kPairsAtOnce = 4, kChannelBytes = Weights::kPairBytes / kPanelChannels;
    const auto prefetch = [](const uint8_t* pair, int channel) FORERUN_ALWAYS {
      prefetch_lines(pair + channel * kChannelBytes + prefetch_distance(Rows), 0,
                     divide_up(kChannelBytes * vectors_for(Rows) * kLanes, kCacheLine));
    };
    const int64_t pairs = int64_t(group.blocks) * kPairs;
    for (int64_t first = 0; first < pairs; first += kPairsAtOnce) {
      for (int i = 0; i < group.count; ++i) {
        add_pairs<Rows>(group.panels[i], first, first + kPairsAtOnce, pairs, tile.rows, sums[i],
                        prefetch);
      }
    }
  }

  // Multiplies many rows, a slice of the inputs at a time.
  static void multiply_many(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    const int64_t pairs = int64_t(group.blocks) * kPairs;
    const int64_t passes =
        divide_up(tile.count, kFloatRows) * (kPanelChannels / kLanes / vectors_for(kFloatRows));
    for (int64_t begin = 0; begin < pairs; begin += kSlicePairs) {
      const int64_t end = lesser(begin + kSlicePairs, pairs);
      for (int i = 0; i < group.count; ++i) {
        Prefetcher ahead(group.panels[i] + end * Weights::kPairBytes,
                         kSlicePairs * Weights::kPairBytes, passes * (end - begin));
        each_group<kFloatRows>(tile.count, [&](int first, auto size) FORERUN_ALWAYS {
          add_pairs<size>(group.panels[i], begin, end, pairs, tile.rows + first, sums[i] + first,
                          [&](const uint8_t*, int) FORERUN_ALWAYS { ahead.advance(); });
        });
      }
    }
  }

  static void multiply(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    if (tile.count > kFloatRows) return multiply_many(group, tile, sums);
    with_constant<kFloatRows>(tile.count,
                              [&](auto rows) { multiply_few<rows>(group, tile, sums); });
  }

  static void decode(const Weight& weight, int channel, float* values) {
    const uint8_t* panel = weight.panel_of(channel);
    const int lane = channel % kLanes;
    for (int input = 0; input < weight.blocks() * kBlockValues; ++input) {
      const uint8_t* pair = panel + int64_t(input / 2) * Weights::kPairBytes;
      values[input] = Weights::widen(pair, input % 2, channel % kPanelChannels - lane)[lane];
    }
  }

  static constexpr Format format(const char* name) {
    return {name, Encoding::kPackedFloat, 0, 1, kBlockBytes, 0, kRuns, multiply, decode};
  }
};

}  // namespace forerun::FORERUN_ISA
