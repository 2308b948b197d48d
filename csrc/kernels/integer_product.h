// Computes products of block-quantized weights and int8 activations. A lane is a channel. Sums
// inside a group are exact integers, and groups are added in order.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

// Holds the kernels of one block format. The parameters are those of Scheme in
// quantization/blocks.py, and formats.py has the layout.
template <int Bits, int ZeroPoint, int UnitBlocks = 1>
struct IntegerProduct {
  static constexpr bool kHasMinimum = ZeroPoint == 0, kHasFactors = UnitBlocks > 1;
  static constexpr int kGroups = kHasFactors && !kHasMinimum ? 2 : 1;  // of a block, a scale each
  static constexpr int kQuads = kBlockValues / 4, kGroupQuads = kQuads / kGroups;
  static constexpr int kLineBytes = 4 * kPanelChannels;
  static constexpr int kScaleBytes = (kHasMinimum ? 4 : 2) * kPanelChannels;
  static constexpr int kHeaderBytes =
      kScaleBytes + (kHasFactors ? 2 * UnitBlocks * kPanelChannels : 0);
  static constexpr int kUnitBytes = kHeaderBytes + UnitBlocks * Bits * kLineBytes;
  static constexpr int kPanelVectors = kPanelChannels / kLanes;
  static constexpr int kCacheLines = divide_up(kUnitBytes / UnitBlocks, kCacheLine);  // of a block
  using Codes = typename Dot<Bits>::Codes;

  // Reads a block of a panel and unpacks it on the way, for rows that need each weight only once.
  struct Packed {
    const uint8_t *scales, *factors, *lines, *ahead;

    FORERUN_INLINE Packed(const uint8_t* unit, int block, int distance = 0)
        : scales(unit),
          factors(unit + kScaleBytes + 2 * block * kPanelChannels),
          lines(unit + kHeaderBytes + block * Bits * kLineBytes),
          ahead(unit + block * kCacheLines * kCacheLine + distance) {}

    // Has each quad read its lines anew: the compiler would keep more of them than registers hold.
    FORERUN_INLINE void pace() { asm volatile("" : "+r"(lines), "+r"(ahead)); }
    // Prefetches a little before each quad: a burst would fill the core's miss buffers, and stall.
    FORERUN_INLINE void prefetch(int quad) const {
      prefetch_lines(ahead, quad * kCacheLines / kQuads, (quad + 1) * kCacheLines / kQuads);
    }

    // Unpacks one quad. The loops are over constants, and leave a shift and a mask for each piece.
    FORERUN_INLINE U32 quad_of(int quad, int vector) const {
      const auto piece = [&](int line, int shift, int low, int high) FORERUN_ALWAYS {
        const U32 bytes = load<U32>(lines + line * kLineBytes + 4 * vector * kLanes);
        return bytes >> shift & ((1u << high) - (1u << low)) * 0x01010101u;
      };
      const int whole = (quad * Bits + 7) / 8;  // the lines whose low bits are earlier quads
      if (whole < Bits && 8 * whole / Bits == quad) return piece(whole, 0, 0, Bits);
      U32 codes = {};
      FORERUN_UNROLL
      for (int line = 0; line < Bits; ++line) {
        const int start =
            line * (8 - Bits) - (quad - whole) * Bits;  // of its top bits, in the code
        const int low = greater(start, 0), high = lesser(start + 8 - Bits, Bits);
        if (low < high) codes |= piece(line, Bits - start, low, high);
      }
      return codes;
    }
    FORERUN_INLINE Codes codes(int quad, int vector) const {
      return Dot<Bits>::prepare(quad_of(quad, vector));
    }
    // Returns the scale if `which` is 0. If it is 1, returns the minimum or second half's scale.
    FORERUN_INLINE F32 scale(int which, int vector) const {
      const int index = which * kPanelChannels + vector * kLanes;
      const F32 shared = load_f16(scales + 2 * (kHasMinimum ? index : vector * kLanes));
      if constexpr (kHasFactors) return shared * to_float(load_i8(factors + index));
      return shared;
    }
  };

  // Holds a block of a panel that is unpacked once for many rows.
  struct Unpacked {
    Codes all_codes[kQuads][kPanelVectors];
    F32 scales[2][kPanelVectors];

    FORERUN_INLINE explicit Unpacked(Packed packed) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        scales[0][v] = packed.scale(0, v);
        if constexpr (kHasMinimum || kHasFactors) scales[1][v] = packed.scale(1, v);
      }
      FORERUN_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        packed.pace();
        packed.prefetch(quad);
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) all_codes[quad][v] = packed.codes(quad, v);
      }
    }
    // Keeps the compiler from loading more of it ahead than there are registers for.
    FORERUN_INLINE void pace() const { asm volatile("" : : "r"(this) : "memory"); }
    static void prefetch(int /*quad*/) {}
    FORERUN_INLINE Codes codes(int quad, int vector) const { return all_codes[quad][vector]; }
    FORERUN_INLINE F32 scale(int which, int vector) const { return scales[which][vector]; }
  };

  // Adds one tile, whose sums stay in registers: Rows x the vectors [first, first + Vectors).
  template <int Rows, int Vectors, class Weights>
  static FORERUN_INLINE void add_tile(Weights& weights, int first, const Int8Block* inputs,
                                      float* sums) {
    FORERUN_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Dot<Bits> dots[Rows][Vectors];
      FORERUN_UNROLL
      for (int step = 0; step < kGroupQuads; ++step) {
        const int quad = group * kGroupQuads + step;
        Codes codes[Vectors];
        weights.pace();
        if (first == 0) weights.prefetch(quad);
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
  static FORERUN_INLINE void add_rows(Weights& weights, const Int8Block* inputs, float* sums) {
    constexpr int kFitting = Dot<Bits>::kTileSums / Rows;
    constexpr int kVectors = lesser(kPanelVectors, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);
    add_tile<Rows, kVectors>(weights, 0, inputs, sums);
    FORERUN_NO_UNROLL
    for (int first = kVectors; first < kPanelVectors; first += kVectors) {
      add_tile<Rows, kVectors>(weights, first, inputs, sums);
    }
  }

  // Calls body(a block of one panel, its inputs, its sums), in the order that streams best.
  template <class Body>
  static FORERUN_INLINE void each_block(const PanelGroup& group, const Int8Block* inputs, int rows,
                                        PanelSums* sums, Body body) {
    for (unsigned block = 0; block < unsigned(group.blocks); ++block, inputs += rows) {
      const int64_t offset = int64_t(block / UnitBlocks) * kUnitBytes;
      for (int i = 0; i < group.count; ++i) {
        body(Packed(group.panels[i] + offset, block % UnitBlocks, prefetch_distance(rows)), inputs,
             sums[i][0]);
      }
    }
  }

  template <int Rows>
  static void multiply_few(const PanelGroup& group, const Int8Block* tile, PanelSums* sums) {
    each_block(group, tile, Rows, sums,
               [](Packed packed, const Int8Block* inputs, float* own)
                   FORERUN_ALWAYS { add_rows<Rows>(packed, inputs, own); });
  }

  // Multiplies whole groups of kDotRows rows, then `Rest` more.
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

  static void multiply(const PanelGroup& group, const void* packed, int rows, PanelSums* sums) {
    const Int8Block* tile = static_cast<const Int8Block*>(packed);
    if (rows <= kDotRows) {
      return with_constant<kDotRows>(rows,
                                     [&](auto count) { multiply_few<count>(group, tile, sums); });
    }
    with_constant<kDotRows>(rows % kDotRows + 1,
                            [&](auto rest) { multiply_many<rest - 1>(group, tile, rows, sums); });
  }

  static void decode(const uint8_t* panel, int channel, int blocks, float* values) {
    const int vector = channel / kLanes, lane = channel % kLanes;
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* unit = panel + int64_t(block / UnitBlocks) * kUnitBytes;
      const Packed packed(unit, block % UnitBlocks);
      for (int quad = 0; quad < kQuads; ++quad) {
        const float scale = packed.scale(quad / kGroupQuads, vector)[lane];
        const uint32_t codes = packed.quad_of(quad, vector)[lane];
        for (int k = 0; k < 4; ++k, ++values) {
          *values = scale * float(int(codes >> 8 * k & 255) - ZeroPoint);
          if constexpr (kHasMinimum) *values += packed.scale(1, vector)[lane];
        }
      }
    }
  }

  static constexpr Format format(const char* name) {
    const int64_t encoding = kGroups == 2 ? Encoding::kPackedHalves : Encoding::kPackedInt8;
    const int runs = Bits == 8 ? greater(2, kRuns / 2) : kRuns;  // A visit reads twice as much.
    return {name, encoding, ZeroPoint, UnitBlocks, kUnitBytes, runs, multiply, decode};
  }
};

}  // namespace forerun::FORERUN_ISA
