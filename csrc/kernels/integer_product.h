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
  static constexpr int kPanelVectors = kPanelChannels / kLanes;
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

  // A block of a panel, unpacked as it is read: for rows that need each weight only once.
  struct Packed {
    const uint8_t* unit;
    int block;

    static void pace() {}
    FORERUN_INLINE Codes codes(int quad, int vector) const {
      return Dot<Bits>::prepare(Place{unit, block, vector * kLanes}.codes(quad));
    }
    FORERUN_INLINE F32 scale(int which, int vector) const {
      return Place{unit, block, vector * kLanes}.scale(which);
    }
  };

  // The same, unpacked once for many rows.
  struct Unpacked {
    Codes all_codes[kQuads][kPanelVectors];
    F32 scales[2][kPanelVectors];

    FORERUN_INLINE explicit Unpacked(const Packed& packed) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        scales[0][v] = packed.scale(0, v);
        if constexpr (kHasMinimum || kHasFactors) scales[1][v] = packed.scale(1, v);
        FORERUN_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) all_codes[quad][v] = packed.codes(quad, v);
      }
    }
    // Keeps the compiler from loading more of it ahead than there are registers for.
    FORERUN_INLINE void pace() const { asm volatile("" : : "r"(this) : "memory"); }
    FORERUN_INLINE Codes codes(int quad, int vector) const { return all_codes[quad][vector]; }
    FORERUN_INLINE F32 scale(int which, int vector) const { return scales[which][vector]; }
  };

  // One tile, whose sums stay in registers: Rows x the vectors [first, first + Vectors).
  template <int Rows, int Vectors, class Weights>
  static FORERUN_INLINE void add_tile(const Weights& weights, int first, const Int8Block* inputs,
                                      float* sums) {
    FORERUN_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Dot<Bits> dots[Rows][Vectors];
      FORERUN_UNROLL
      for (int step = 0; step < kGroupQuads; ++step) {
        const int quad = group * kGroupQuads + step;
        Codes codes[Vectors];
        weights.pace();
        FORERUN_UNROLL
        for (int v = 0; v < Vectors; ++v) codes[v] = weights.codes(quad, first + v);
        FORERUN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int row = i / Vectors, v = i % Vectors;
          if (step == 0) dots[row][v].start();
          dots[row][v].add(step, codes[v], inputs[row].codes + 4 * quad);
        }
      }
      weights.pace();
      F32 scales[Vectors], minima[Vectors];
      FORERUN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        scales[v] = weights.scale(group, first + v);
        if constexpr (kHasMinimum) minima[v] = weights.scale(1, first + v);
      }
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const I32 offset = I32{} + (kHasMinimum ? 0 : inputs[row].offsets[group]);
        const F32 input_scale = splat(inputs[row].scale), total = splat(inputs[row].total);
        FORERUN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* place = sums + row * kPanelChannels + (first + v) * kLanes;
          const F32 dot = to_float(dots[row][v].finish(offset)) * input_scale;
          F32 sum = fma(dot, scales[v], load(place));
          if constexpr (kHasMinimum) sum = fma(total, minima[v], sum);
          store(place, sum);
        }
      }
    }
  }

  template <int Rows, class Weights>
  static FORERUN_INLINE void add_rows(const Weights& weights, const Int8Block* inputs,
                                      float* sums) {
    constexpr int kFitting = Dot<Bits>::kTileSums / Rows;
    constexpr int kVectors = lesser(kPanelVectors, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);
    FORERUN_NO_UNROLL
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      add_tile<Rows, kVectors>(weights, first, inputs, sums);
    }
  }

  // Calls body(a block of one panel, its inputs, its sums), in the order that streams best.
  template <class Body>
  static FORERUN_INLINE void each_block(const PanelGroup& group, const Int8Block* inputs, int rows,
                                        PanelSums* sums, Body body) {
    constexpr int kShare = int(round_up(kUnitBytes / UnitBlocks, kCacheLine));
    for (unsigned block = 0; block < unsigned(group.blocks); ++block, inputs += rows) {
      const int64_t offset = int64_t(block / UnitBlocks) * kUnitBytes;
      for (int i = 0; i < group.count; ++i) {
        const Packed packed = {group.panels[i] + offset, int(block % UnitBlocks)};
        prefetch_ahead<kShare>(packed.unit + packed.block * kShare);
        body(packed, inputs, sums[i][0]);
      }
    }
  }

  template <int Rows>
  static void multiply_few(const PanelGroup& group, const Int8Block* tile, PanelSums* sums) {
    each_block(group, tile, Rows, sums,
               [](const Packed& packed, const Int8Block* inputs, float* own)
                   FORERUN_ALWAYS { add_rows<Rows>(packed, inputs, own); });
  }

  // Whole groups of kDotRows, then `Rest` more.
  template <int Rest>
  static void multiply_many(const PanelGroup& group, const Int8Block* tile, int rows,
                            PanelSums* sums) {
    each_block(group, tile, rows, sums,
               [rows](const Packed& packed, const Int8Block* inputs, float* own) FORERUN_ALWAYS {
                 const Unpacked weights(packed);
                 int row = 0;
                 for (; row < rows - Rest; row += kDotRows) {
                   add_rows<kDotRows>(weights, inputs + row, own + row * kPanelChannels);
                 }
                 if constexpr (Rest > 0)
                   add_rows<Rest>(weights, inputs + row, own + row * kPanelChannels);
               });
  }

  static void multiply(const PanelGroup& group, const void* staged, int rows, PanelSums* sums) {
    const Int8Block* tile = static_cast<const Int8Block*>(staged);
    if (rows <= kDotRows) {
      return with_constant<kDotRows>(rows,
                                     [&](auto count) { multiply_few<count>(group, tile, sums); });
    }
    with_constant<kDotRows>(rows % kDotRows + 1,
                            [&](auto rest) { multiply_many<rest - 1>(group, tile, rows, sums); });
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
