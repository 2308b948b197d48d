// Unpacks the codes of one block of a panel. quantization/formats.py, grids.py and ternary_grid.py
// have the layouts.
#pragma once

#include "kernels/integer_tile.h"
#include "kernels/unit_layout.h"

namespace forerun::FORERUN_ISA {

FORERUN_INLINE U32 load_line(const uint8_t* lines, int64_t line, int vector) {
  return load<U32>(lines + line * kLineBytes + 4 * vector * kLanes);
}

// Reads codes that are stored as bit fields, and shifts each `Up` within its byte.
template <int Bits, int Up>
struct PackedCodes {
  const uint8_t* lines;

  FORERUN_INLINE PackedCodes(const uint8_t* first, int64_t block, const uint16_t* /*grid*/)
      : lines(first + Bits * block * kLineBytes) {}

  // The loop is over constants, and leaves a shift and a mask for each field of a quad.
  FORERUN_INLINE U32 quad_of(int quad, int vector) const {
    U32 codes = {};
    FORERUN_UNROLL
    for (int line = 0; line < Bits; ++line) {
      const Field field = field_of(Bits, quad, line);
      if (!field.mask) continue;
      const U32 word = load_line(lines, line, vector);
      const int down = field.shift - Up;
      codes |= (down < 0 ? word << -down : word >> down) & field.mask << Up;
    }
    return codes;
  }
};

// Reads codes that are a sign and a magnitude, where an entry of a grid has several magnitudes of
// `Bits` bits. It looks up two entries at a time, so quads must be asked for in order.
template <int Bits, int IndexBits>
struct GridCodes {
  static constexpr int kBlockLines = grid_block_lines(Bits), kEntryQuads = 4 / Bits;
  static constexpr int kHigh = IndexBits - 8, kBlockHigh = grid_high_bits(Bits, IndexBits);
  const uint8_t *lines, *high_line;
  int high_shift;
  const uint16_t* grid;
  U32 pairs[kPanelVectors];

  FORERUN_INLINE GridCodes(const uint8_t* first, int64_t block, const uint16_t* grid)
      : lines(first + block * kBlockLines * kLineBytes),
        high_line(first + (kUnitBlocks * kBlockLines + (block * kBlockHigh >> 5)) * kLineBytes),
        high_shift(int(block * kBlockHigh & 31)),
        grid(grid) {}

  FORERUN_INLINE U32 quad_of(int quad, int vector) {
    const int entry = quad / kEntryQuads, pair = entry / 2;
    if (quad % (2 * kEntryQuads) == 0) {
      U32 indices = load_line(lines, 1 + pair / 2, vector) >> pair % 2 * 8 & 0x00ff00ff;
      if constexpr (IndexBits > 8) {
        const U32 high = load_line(high_line, 0, vector) >> (high_shift + 2 * kHigh * pair) &
                         ((1 << 2 * kHigh) - 1);
        indices |= (high << 8 | high << (24 - kHigh)) & ((1u << kHigh) - 1) * 0x01000100;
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

// Reads codes from the ternary grid, and doubles them. An entry has two quads, and half a block has
// its two indices made together, so a group's quads must be asked for in order.
template <int IndexBits, int Groups>
struct TernaryCodes {
  const uint8_t* lines;  // of the unit
  int64_t block;
  const uint16_t* grid;
  U32 high[kPanelVectors], entries[kPanelVectors][2];

  FORERUN_INLINE TernaryCodes(const uint8_t* first, int64_t block, const uint16_t* grid)
      : lines(first), block(block), grid(grid) {}

  FORERUN_INLINE U32 quad_of(int quad, int vector) {
    if (quad % (kQuads / Groups) == 0) high[vector] = high_bytes(vector);
    if (quad % 4 == 0) look_up_words(grid, indices(quad / 4, vector), entries[vector]);
    const U32 entry = entries[vector][quad / 2 % 2];
    return (quad % 2 ? entry >> 3 : entry << 1) & 30 * kEachByte;
  }

 private:
  // Returns the two indices of half a block, as a pair of uint16.
  FORERUN_INLINE U32 indices(int half, int vector) const {
    const U32 low = load_line(lines, block, vector), top = high[vector];
    return half ? (low >> 8 & 0x00ff00ff) | (top & 0xff00ff00)
                : (low & 0x00ff00ff) | (top << 8 & 0xff00ff00);
  }
  // Returns the high bits of the block's four indices, each in the place of its low byte.
  FORERUN_INLINE U32 high_bytes(int vector) const {
    const auto field = [&](int lowest_bit, int width) FORERUN_ALWAYS {
      const Plane plane(lowest_bit, width, block);
      const U32 own = load_line(lines, plane.line, vector) >> plane.shift;
      return (own & ((1u << width) - 1) * kEachByte) << (lowest_bit - 8);
    };
    if constexpr (IndexBits == kTernaryBits) return field(8, 4);
    const uint8_t* factors = lines - (kUnitBlocks / 2 - (block >> 1)) * kPanelChannels;
    const I32 flags = load_i8(factors + vector * kLanes) << (28 - int(block & 1) * 4) >> 31;
    return field(8, 2) | field(10, 1) | ((U32)flags & 8 * kEachByte);
  }
};

}  // namespace forerun::FORERUN_ISA
