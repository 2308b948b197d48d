// Says where the parts of a quantized unit lie, for the kernels of every target.
// quantization/formats.py, grids.py and ternary_grid.py describe the layouts.
#pragma once

#include "kernels/api.h"
#include "kernels/target.h"

namespace forerun::FORERUN_ISA {

constexpr int kQuads = kBlockValues / 4;
constexpr int kLineBytes = 4 * kPanelChannels;  // A line has four bytes for each channel.
constexpr uint32_t kEachByte = 0x01010101;

// Holds the sizes of what stands before a unit's codes. `Header` in layout.py lists the kinds.
template <int Kind, bool HasMinimum, int Groups>
struct HeaderSizes {
  static constexpr int kBlocks = Kind >= Header::kByteFactors ? kUnitBlocks : 1;
  static constexpr int kFactors = kBlocks * Groups * (1 + HasMinimum);
  static constexpr int kScaleBytes = Kind == Header::kFp8        ? 4 * sizeof(float)
                                     : Kind == Header::kExponent ? kPanelChannels
                                     : Kind == Header::kZero ? 2 * kPanelChannels
                                                             : (2 << HasMinimum) * kPanelChannels;
  static constexpr int kFactorRows = Kind < Header::kZero           ? 0
                                     : Kind == Header::kZero        ? 1
                                     : Kind <= Header::kByteFactors ? kFactors
                                                                    : kFactors / 2;
  static constexpr int kBytes = kScaleBytes + kFactorRows * kPanelChannels;
};

constexpr int grid_block_lines(int bits) { return 1 + bits / 2; }

// Returns the bits that a block's indices have beyond their low bytes.
constexpr int grid_high_bits(int bits, int index_bits) { return 2 * bits * (index_bits - 8); }

constexpr bool has_ternary_grid(int book, int index_bits) { return index_bits && book == kAbsent; }

// An index into the ternary grid has so many bits, and an entry is two uint16.
constexpr int kTernaryBits = 12, kTernaryEntries = 1 << kTernaryBits;

// Says where one field of a block's indices into that grid lies.
struct Plane {
  int64_t line;
  int shift;

  FORERUN_INLINE constexpr Plane(int lowest_bit, int width, int64_t block)
      : line(lowest_bit + (block * width >> 3)), shift(int(block * width & 7)) {}
};

constexpr int unit_lines(int bits, int book, int index_bits, int blocks) {
  if (!index_bits) return blocks * bits;
  if (has_ternary_grid(book, index_bits)) return index_bits;
  return blocks * grid_block_lines(bits) + blocks * grid_high_bits(bits, index_bits) / 32;
}

// A Field is the bits `line >> shift & mask` of a quad's four codes.
struct Field {
  int shift;
  uint32_t mask;  // It is zero if the line has none of them.
};

FORERUN_INLINE constexpr Field field_of(int bits, int quad, int line) {
  const int whole = (quad * bits + 7) / 8;  // the lines whose low bits are earlier quads
  if (whole < bits && 8 * whole / bits == quad) {
    return {0, line == whole ? ((1u << bits) - 1) * kEachByte : 0};
  }
  const int start = line * (8 - bits) - (quad - whole) * bits;  // of its top bits, in the code
  const int low = greater(start, 0), high = lesser(start + 8 - bits, bits);
  return low < high ? Field{bits - start, ((1u << high) - (1u << low)) * kEachByte} : Field{0, 0};
}

// Returns 2 ** (byte - 127).
FORERUN_INLINE F32 power_of_two(I32 byte) { return bit_cast<F32>(bit_cast<U32>(byte) << 24 >> 1); }

FORERUN_INLINE F32 e4m3_magnitude(I32 byte) {
  const I32 bits = byte & 127;
  return bits < 8 ? to_float(bits) * 0x1p-9f : bit_cast<F32>((bits << 20) + (120 << 23));
}

}  // namespace forerun::FORERUN_ISA
