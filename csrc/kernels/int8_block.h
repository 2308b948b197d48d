// Defines the block of rounded activations that an integer product reads, on every target.
#pragma once

#include "kernels/lane_math.h"

namespace forerun::FORERUN_ISA {

constexpr int32_t pair_of(int32_t low, int32_t high) {
  return int32_t(uint32_t(high) << 16 | uint16_t(low));
}

struct alignas(16) Int8Block {
  // These are -(the weights' zero point) * sum(codes), in the form that the layer's Dot takes.
  struct Offsets {
    int32_t whole, halves[2];
  };
  // These meet a format's minima. A pair is two int16 sums of codes.
  struct Sums {
    float total;  // scale * sum(codes)
    int32_t pair_of_halves;
    int32_t pair_of_blocks;  // of this one and the next, in a unit
  };

  int8_t codes[kBlockValues];
  float scale;
  union {
    Offsets offsets;  // for weights that have a zero point
    Sums sums;        // for those that have none
  };

  // Takes the sums of the two halves of its codes, once it has its scale.
  FORERUN_INLINE void set_sums(int32_t first, int32_t second, int32_t zero_point) {
    if (zero_point) {
      offsets = {-zero_point * (first + second), {-zero_point * first, -zero_point * second}};
    } else {
      sums = {scale * float(first + second), pair_of(first, second), 0};
    }
  }
};
static_assert(sizeof(Int8Block) == kPackedInt8Bytes);

// Returns the scale of values up to a magnitude. With only 22 bits, its product with the constant
// in gpu/integer_format.h is exact, which spares a GPU one float operation in three.
FORERUN_INLINE float scale_for(float largest) {
  return bit_cast<float>(bit_cast<int32_t>(largest / 127.0f) & ~3);
}

// Says whether such values can be rounded. The codes of any others are zero.
FORERUN_INLINE bool has_codes(float largest) { return largest > 1e-30f && largest < kInfinity; }

}  // namespace forerun::FORERUN_ISA
