// Unpacks a block's codes into the operand of the matrix instruction, as signed bytes.
// kernels/block_codes.h reads the same layouts for a CPU.
#pragma once

#include "gpu/pieces.h"
#include "kernels/unit_layout.h"

namespace forerun::gpu {

using Words = Array<uint32_t, kLaneChannels>;  // one quad of each of a lane's channels

// Integer sums have no order, so lane 4g + t may take any two quads of a block, if it takes the
// same of the activations. Neighbours suit most layouts, but half a block needs a quad from every
// lane.
constexpr int quad_of(bool takes_neighbours, int t, int half) {
  return takes_neighbours ? 2 * t + half : t + 4 * half;
}

// Holds a byte for each t.
struct ByLane {
  uint32_t bytes;

  FORERUN_INLINE uint32_t operator[](int t) const {
    return bytes == (bytes & 255) * kEachByte ? bytes & 255 : bytes >> 8 * t & 255;
  }
};

// Holds the bit fields that make up one of each lane's two quads. A lane with fewer has empty
// masks.
struct LaneFields {
  static constexpr int kMost = 3;
  ByLane lines[kMost], shifts[kMost], masks[kMost];
  int count;

  constexpr LaneFields(int bits, bool takes_neighbours, int half)
      : lines{}, shifts{}, masks{}, count(0) {
    for (int t = 0; t < 4; ++t) {
      for (int line = 0, found = 0; line < bits; ++line) {
        const Field field = field_of(bits, quad_of(takes_neighbours, t, half), line);
        if (!field.mask) continue;
        lines[found].bytes |= line << 8 * t;
        shifts[found].bytes |= field.shift << 8 * t;
        masks[found].bytes |= (field.mask & 255) << 8 * t;
        count = greater(count, ++found);
      }
    }
  }
};

// Returns one of a lane's quads of codes that are bit fields, each shifted `Up` within its byte.
template <int Bits, bool TakesNeighbours, int Half, int Up, class Piece>
FORERUN_INLINE Words packed_codes(const Piece& piece, int lines, int g, int t) {
  constexpr LaneFields kFields(Bits, TakesNeighbours, Half);
  Words codes = {};
  FORERUN_UNROLL
  for (int i = 0; i < kFields.count; ++i) {
    const auto words =
        piece.template at<Words>(lines, kFields.lines[i][t] * kLineBytes + g * sizeof(Words));
    const uint32_t turn = kFields.shifts[i][t] - Up;
    const bool is_straight = kFields.shifts[i].bytes == Up * kEachByte;
    const uint32_t mask = (kFields.masks[i][t] << Up) * kEachByte;
    unrolled<kLaneChannels>(
        [&](int c) { codes[c] |= (is_straight ? words[c] : rotate_right(words[c], turn)) & mask; });
  }
  return codes;
}

// Returns a quad of codes that are a sign and a magnitude from a grid. `lines` are the unit's.
template <int Bits, int IndexBits, class Piece>
FORERUN_INLINE Words grid_codes(const Piece& piece, int lines, int block, int g, int quad,
                                const uint16_t* grid) {
  constexpr int kBlockLines = grid_block_lines(Bits), kEntryQuads = 4 / Bits;
  const auto line = [&](int common, int own) {
    return piece.template at<Words>(lines + common * kLineBytes,
                                    own * kLineBytes + g * sizeof(Words));
  };
  const int entry = quad / kEntryQuads, pair = entry / 2;
  const int high_bit = block * grid_high_bits(Bits, IndexBits);
  const Words signs = line(block * kBlockLines, 0), low = line(block * kBlockLines + 1, pair / 2);
  const Words high = IndexBits > 8 ? line(kUnitBlocks * kBlockLines + high_bit / 32, 0) : Words{};
  Words codes;
  unrolled<kLaneChannels>([&](int c) {
    const uint32_t top =
        high[c] >> (high_bit % 32 + (IndexBits - 8) * entry) & ((1u << (IndexBits - 8)) - 1);
    const uint32_t own = grid[top << 8 | (low[c] >> (pair % 2 * 8 + entry % 2 * 16) & 255)];
    const uint32_t magnitudes = (own | own << 12) >> quad % kEntryQuads * Bits;
    codes[c] = (magnitudes & (Bits == 2 ? 3 : 7) * kEachByte) | (signs[c] >> quad & kEachByte) << 3;
  });
  return codes;
}

// Returns a quad of codes from the ternary grid, doubled. `lines` are the unit's.
template <int IndexBits, class Piece>
FORERUN_INLINE Words ternary_codes(const Piece& piece, int lines, int block, int g, int quad,
                                   const uint16_t* grid) {
  Words indices = {};
  const auto add_field = [&](int lowest_bit, int width) {
    const Plane plane(lowest_bit, width, block);
    const auto words = piece.template at<Words>(lines + plane.line * kLineBytes, g * sizeof(Words));
    const int shift = plane.shift + quad / 4 * 8 + quad / 2 % 2 * 16;
    unrolled<kLaneChannels>(
        [&](int c) { indices[c] |= (words[c] >> shift & ((1u << width) - 1)) << lowest_bit; });
  };
  add_field(0, 8);
  if constexpr (IndexBits == kTernaryBits) {
    add_field(8, 4);
  } else {
    add_field(8, 2), add_field(10, 1);
    const int factors = lines - (kUnitBlocks / 2 - block / 2) * kPanelChannels;
    const uint32_t flags = piece.template in_row<uint32_t, true>(factors, 4 * g) >> block % 2 * 4;
    unrolled<kLaneChannels>([&](int c) { indices[c] |= (flags >> 8 * c & 8) << 8; });
  }
  Words codes;
  unrolled<kLaneChannels>([&](int c) {
    codes[c] = (load<uint32_t>(grid + 2 * indices[c]) >> quad % 2 * 4 & 15 * kEachByte) << 1;
  });
  return codes;
}

constexpr uint32_t codebook_word(int book, int word) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= uint32_t(uint8_t(kCodebooks[book][4 * word + i])) << 8 * i;
  return bytes;
}

// Replaces each byte, which is below 16, by that entry of a codebook.
template <int Book>
FORERUN_INLINE uint32_t look_up(uint32_t codes) {
  constexpr uint32_t kWords[] = {codebook_word(Book, 0), codebook_word(Book, 1),
                                 codebook_word(Book, 2), codebook_word(Book, 3)};
  const uint32_t nibbles = pick_bytes(codes | codes >> 4, 0, 0x20), choice = nibbles & 0x7777;
  return pick_bytes(pick_bytes(kWords[0], kWords[1], choice),
                    pick_bytes(kWords[2], kWords[3], choice), (nibbles >> 1 & 0x4444) | 0x3210);
}

}  // namespace forerun::gpu
