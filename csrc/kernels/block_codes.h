// Unpacks the codes of one block of a panel. quantization/formats.py and grids.py have the layouts.
#pragma once

#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

constexpr int kLineBytes = 4 * kPanelChannels;  // A line has four bytes for each channel.
constexpr uint32_t kEachByte = 0x01010101;

FORERUN_INLINE U32 load_line(const uint8_t* lines, int64_t line, int vector) {
  return load<U32>(lines + line * kLineBytes + 4 * vector * kLanes);
}

// Reads codes that are stored as bit fields.
template <int Bits>
struct PackedCodes {
  const uint8_t* lines;

  static constexpr int lines_in(int blocks) { return blocks * Bits; }
  FORERUN_INLINE PackedCodes(const uint8_t* first, int64_t block, const uint16_t* /*grid*/)
      : lines(first + lines_in(1) * block * kLineBytes) {}

  // The loops are over constants, and leave a shift and a mask for each piece of a quad.
  FORERUN_INLINE U32 quad_of(int quad, int vector) const {
    const auto piece = [&](int line, int shift, int low, int high) FORERUN_ALWAYS {
      return load_line(lines, line, vector) >> shift & ((1u << high) - (1u << low)) * kEachByte;
    };
    const int whole = (quad * Bits + 7) / 8;  // the lines whose low bits are earlier quads
    if (whole < Bits && 8 * whole / Bits == quad) return piece(whole, 0, 0, Bits);
    U32 codes = {};
    FORERUN_UNROLL
    for (int line = 0; line < Bits; ++line) {
      const int start = line * (8 - Bits) - (quad - whole) * Bits;  // of its top bits, in the code
      const int low = greater(start, 0), high = lesser(start + 8 - Bits, Bits);
      if (low < high) codes |= piece(line, Bits - start, low, high);
    }
    return codes;
  }
};

// Reads codes that are a sign and a magnitude, where an entry of a grid has several magnitudes of
// `Bits` bits. It looks up two entries at a time, so quads must be asked for in order.
template <int Bits, int IndexBits>
struct GridCodes {
  static constexpr int kBlockLines = 1 + Bits / 2, kEntryQuads = 4 / Bits;
  const uint8_t *lines, *high_line;
  int high_shift;
  const uint16_t* grid;
  U32 pairs[kPanelVectors];

  static constexpr int lines_in(int blocks) {
    return blocks * kBlockLines + (IndexBits > 8 ? blocks / 4 : 0);
  }
  FORERUN_INLINE GridCodes(const uint8_t* first, int64_t block, const uint16_t* grid)
      : lines(first + block * kBlockLines * kLineBytes),
        high_line(first + (kUnitBlocks * kBlockLines + (block >> 2)) * kLineBytes),
        high_shift(int(block & 3) * 8),
        grid(grid) {}

  FORERUN_INLINE U32 quad_of(int quad, int vector) {
    const int entry = quad / kEntryQuads, pair = entry / 2;
    if (quad % (2 * kEntryQuads) == 0) {
      U32 indices = load_line(lines, 1 + pair / 2, vector) >> pair % 2 * 8 & 0x00ff00ff;
      if constexpr (IndexBits > 8) {
        const U32 high = load_line(high_line, 0, vector) >> (high_shift + 4 * pair) & 15;
        indices |= (high << 8 | high << 22) & ((1u << (IndexBits - 8)) - 1) * 0x01000100;
      }
      pairs[vector] = look_up_pairs<1 << IndexBits>(grid, indices);
    }
    const U32 own = entry % 2 ? pairs[vector] >> 16 : pairs[vector] & 0xffff;
    const U32 magnitudes = (own | own << 12) >> quad % kEntryQuads * Bits;
    const U32 signs = load_line(lines, 0, vector);
    return (magnitudes & (Bits == 2 ? 3 : 7) * kEachByte) |
           ((quad < 3 ? signs << (3 - quad) : signs >> (quad - 3)) & 8 * kEachByte);
  }
};

}  // namespace forerun::FORERUN_ISA
