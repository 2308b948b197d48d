// Reads block-quantized weights, and multiplies them with int8 activations.
#pragma once

#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

// Holds a codebook, with a zero point added, once for each 16 bytes of a vector.
struct Codebook {
  uint8_t entries[64] = {};
  constexpr Codebook(int index, int zero_point) {
    for (int i = 0; i < 64 && index != kAbsent; ++i)
      entries[i] = uint8_t(kCodebooks[index][i % 16] + zero_point);
  }
};

// Holds the kernels of one block format. The parameters are those of Scheme in
// quantization/blocks.py, and formats.py has the layout.
template <int Bits, int ZeroPoint, int Groups = 1, int FactorBits = 0, bool HasExponent = false,
          int Book = kAbsent>
struct IntegerProduct {
  static constexpr bool kHasMinimum = ZeroPoint == 0;
  static constexpr int kBlocks = FactorBits ? kUnitBlocks : 1;  // of a unit
  static constexpr int kLineBytes = 4 * kPanelChannels;
  static constexpr int kScaleBytes = (HasExponent ? 1 : kHasMinimum ? 4 : 2) * kPanelChannels;
  static constexpr int kHeaderBytes =
      kScaleBytes + kBlocks * Groups * (1 + kHasMinimum) * FactorBits / 8 * kPanelChannels;
  static constexpr int kUnitBytes = kHeaderBytes + kBlocks * Bits * kLineBytes;
  static constexpr int kCacheLines = divide_up(kUnitBytes / kBlocks, kCacheLine);  // of a block
  static constexpr Codebook kCodebook = {Book, ZeroPoint};
  static constexpr int kValueBits = Book == kAbsent ? Bits : __builtin_ctz(2 * ZeroPoint);
  using Arithmetic = IntegerTile<kValueBits, kHasMinimum, Groups, kBlocks>;

  // Reads a block's codes and unpacks them on the way, for rows that need each weight only once.
  struct Block {
    const uint8_t *lines, *ahead;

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
    // Returns the integers that a quad's codes stand for, plus the zero point.
    FORERUN_INLINE U32 values(int quad, int vector) const {
      if constexpr (Book == kAbsent) return quad_of(quad, vector);
      return look_up(load<U32>(kCodebook.entries), quad_of(quad, vector));
    }
    FORERUN_INLINE typename Arithmetic::Codes codes(int quad, int vector) const {
      return Dot<kValueBits>::prepare(values(quad, vector));
    }
  };

  // Reads a unit of a panel as it is stored. integer_tile.h says what each function returns.
  struct Unit {
    const uint8_t* start;
    int distance;  // of prefetches

    FORERUN_INLINE Unit(const uint8_t* panel, int64_t index, int distance = 0)
        : start(panel + index * kUnitBytes), distance(distance) {}

    FORERUN_INLINE Block block(int64_t index) const {
      return {start + kHeaderBytes + index * Bits * kLineBytes,
              start + index * (kUnitBytes / kBlocks) + distance};
    }
    FORERUN_INLINE F32 scale(int which, int vector) const {
      const int index = which * kPanelChannels + vector * kLanes;
      if constexpr (HasExponent) return (F32)((U32)load_i8(start + index) << 24 >> 1) * 0.5f;
      return load_f16(start + 2 * index);
    }
    FORERUN_INLINE I32 factor(int64_t group, int vector, bool of_minimum = false) const {
      const int64_t line = group * (1 + kHasMinimum) + of_minimum;
      return load_i8(start + kScaleBytes + line * kPanelChannels + vector * kLanes);
    }
    FORERUN_INLINE I32 minima(int64_t pair, int vector) const {
      const U32 low = (U32)factor(2 * pair, vector, true),
                high = (U32)factor(2 * pair + 1, vector, true);
      return (I32)((low & 0xffff) | high << 16);
    }
  };

  // Multiplies few rows, which is bound by memory. It moves from panel to panel at each unit, to
  // keep all streams going.
  template <int Rows>
  static void multiply_few(const PanelGroup& group, const Tile& tile, PanelSums* all_sums) {
    constexpr int kVectors = Arithmetic::vectors_for(Rows);
    const void* rows[Rows];
    FORERUN_UNROLL
    for (int i = 0; i < Rows; ++i) rows[i] = tile.rows[i];
    for (int64_t index = 0, units = divide_up(group.blocks, kBlocks); index < units; ++index) {
      for (int i = 0; i < group.count; ++i) {
        const Unit unit(group.panels[i], index, prefetch_distance(Rows));
        F32* sums = reinterpret_cast<F32*>(all_sums[i]);
        const auto add = [&](int first, auto between) FORERUN_ALWAYS {
          Arithmetic::template add_unit<Rows, kVectors, kPanelVectors>(unit, first, rows, index,
                                                                       sums + first, between);
        };
        add(0, [&](const Block& block, int quad) FORERUN_ALWAYS { block.prefetch(quad); });
        FORERUN_NO_UNROLL
        for (int first = kVectors; first < kPanelVectors; first += kVectors) {
          add(first, [](const Block&, int) {});
        }
      }
    }
  }

  // Multiplies many rows, and unpacks each weight once for all of them.
  static void multiply_many(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    typename Arithmetic::Slice slice;
    const int units = int(divide_up(group.blocks, kBlocks));
    for (slice.begin = 0; slice.begin < units; slice.begin += slice.kUnits) {
      slice.count = lesser(slice.kUnits, units - slice.begin);
      for (int i = 0; i < group.count; ++i) {
        for (int unit = 0; unit < slice.count; ++unit) {
          slice.units[unit].fill(Unit(group.panels[i], slice.begin + unit));
        }
        const uint8_t* next = Unit(group.panels[i], slice.begin + slice.count).start;
        Arithmetic::add_slice(slice, tile, sums[i], next, slice.kUnits * kUnitBytes);
      }
    }
  }

  static void multiply(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    if (tile.count > kDotRows) return multiply_many(group, tile, sums);
    with_constant<kDotRows>(tile.count, [&](auto rows) { multiply_few<rows>(group, tile, sums); });
  }

  static void decode(const uint8_t* panel, int channel, int blocks, float* values) {
    const int vector = channel / kLanes, lane = channel % kLanes;
    for (int block = 0; block < blocks; ++block) {
      const Unit unit(panel, block / kBlocks);
      for (int quad = 0; quad < kQuads; ++quad) {
        const int group = block % kBlocks * Groups + quad * Groups / kQuads;
        const auto scale = [&](bool is_minimum) {
          if constexpr (!FactorBits) return unit.scale(group + is_minimum, vector)[lane];
          return unit.scale(is_minimum, vector)[lane] *
                 float(unit.factor(group, vector, is_minimum)[lane]);
        };
        const uint32_t codes = unit.block(block % kBlocks).values(quad, vector)[lane];
        for (int k = 0; k < 4; ++k, ++values) {
          *values = scale(false) * float(int(codes >> 8 * k & 255) - ZeroPoint);
          if constexpr (kHasMinimum) *values += scale(true);
        }
      }
    }
  }

  static constexpr Format format(const char* name) {
    const int64_t encoding = FactorBits ? Encoding::kPackedUnits : Encoding::kPackedInt8;
    const int runs = Bits == 8 ? greater(2, kRuns / 2) : kRuns;  // A visit reads twice as much.
    return {name, encoding, ZeroPoint, kBlocks, kUnitBytes, runs, multiply, decode};
  }
};

}  // namespace forerun::FORERUN_ISA
