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
template <int Bits, int ZeroPoint, int UnitBlocks, bool HasExponent = false, int Book = kAbsent>
struct IntegerProduct {
  static constexpr bool kHasMinimum = ZeroPoint == 0, kHasFactors = UnitBlocks > 1;
  static constexpr int kGroups = kHasFactors && !kHasMinimum ? 2 : 1;  // of a block, a scale each
  static constexpr int kLineBytes = 4 * kPanelChannels;
  static constexpr int kScaleBytes = (HasExponent ? 1 : kHasMinimum ? 4 : 2) * kPanelChannels;
  static constexpr int kHeaderBytes =
      kScaleBytes + (kHasFactors ? 2 * UnitBlocks * kPanelChannels : 0);
  static constexpr int kUnitBytes = kHeaderBytes + UnitBlocks * Bits * kLineBytes;
  static constexpr int kCacheLines = divide_up(kUnitBytes / UnitBlocks, kCacheLine);  // of a block
  static constexpr Codebook kCodebook = {Book, ZeroPoint};
  static constexpr int kValueBits = Book == kAbsent ? Bits : __builtin_ctz(2 * ZeroPoint);
  using Arithmetic = IntegerTile<kValueBits, kHasMinimum, kGroups>;

  // Reads a block of a panel and unpacks it on the way, for rows that need each weight only once.
  struct Packed {
    const uint8_t *scales, *factors, *lines, *ahead;

    FORERUN_INLINE Packed(const uint8_t* panel, unsigned block, int distance = 0)
        : scales(panel + int64_t(block / UnitBlocks) * kUnitBytes),
          factors(scales + kScaleBytes + 2 * (block % UnitBlocks) * kPanelChannels),
          lines(scales + kHeaderBytes + block % UnitBlocks * Bits * kLineBytes),
          ahead(scales + block % UnitBlocks * kCacheLines * kCacheLine + distance) {}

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
    // Returns the scale if `which` is 0. If it is 1, returns the minimum or second half's scale.
    FORERUN_INLINE F32 scale(int which, int vector) const {
      const int index = which * kPanelChannels + vector * kLanes;
      if constexpr (HasExponent) return (F32)((U32)load_i8(scales + index) << 24 >> 1) * 0.5f;
      const F32 shared = load_f16(scales + 2 * (kHasMinimum ? index : vector * kLanes));
      if constexpr (kHasFactors) return shared * to_float(load_i8(factors + index));
      return shared;
    }
  };

  // Multiplies few rows, which is bound by memory. It moves from panel to panel at each block, to
  // keep all streams going.
  template <int Rows>
  static void multiply_few(const PanelGroup& group, const Tile& tile, PanelSums* all_sums) {
    constexpr int kVectors = Arithmetic::vectors_for(Rows);
    const void* rows[Rows];
    FORERUN_UNROLL
    for (int i = 0; i < Rows; ++i) rows[i] = tile.rows[i];
    for (int block = 0; block < group.blocks; ++block) {
      for (int i = 0; i < group.count; ++i) {
        Packed packed(group.panels[i], block, prefetch_distance(Rows));
        F32* sums = reinterpret_cast<F32*>(all_sums[i]);
        const auto add = [&](int first, auto between) FORERUN_ALWAYS {
          Arithmetic::template add_block<Rows, kVectors, kPanelVectors>(packed, first, rows, block,
                                                                        sums + first, between);
        };
        add(0, [&](int quad) FORERUN_ALWAYS { packed.prefetch(quad); });
        FORERUN_NO_UNROLL
        for (int first = kVectors; first < kPanelVectors; first += kVectors) add(first, [](int) {});
      }
    }
  }

  // Multiplies many rows, and unpacks each weight once for all of them.
  static void multiply_many(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    typename Arithmetic::Slice slice;
    for (slice.begin = 0; slice.begin < group.blocks; slice.begin += slice.kBlocks) {
      slice.count = lesser(slice.kBlocks, group.blocks - slice.begin);
      for (int i = 0; i < group.count; ++i) {
        for (int block = 0; block < slice.count; ++block) {
          slice.blocks[block].fill(Packed(group.panels[i], slice.begin + block));
        }
        const uint8_t* next = Packed(group.panels[i], slice.begin + slice.count).scales;
        Arithmetic::add_slice(slice, tile, sums[i], next, slice.kBlocks * kUnitBytes / UnitBlocks);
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
      const Packed packed(panel, block);
      for (int quad = 0; quad < kQuads; ++quad) {
        const float scale = packed.scale(quad * kGroups / kQuads, vector)[lane];
        const uint32_t codes = packed.values(quad, vector)[lane];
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
