// Defines the Dot of the layers that have no instruction to sum bytes into 32 bits. A layer first
// defines multiply_bytes(), add_pairs(), and the sizes of its tiles.
#pragma once

namespace forerun::FORERUN_ISA {

// A lane's sum is a pair of int16: one for the first two codes of each quad, and one for the
// others. The instruction that widens a pair also multiplies it, so a group's factor costs nothing.
constexpr bool kSumsPairs = true;
constexpr I32 kOnes = I32{} + 0x10001;

// An int16 wraps, so only a finished sum must fit it. Codes with a zero point of up to 32 then
// need no more room than those of 4 bits, if their sum starts at its offset.
constexpr int dot_bits(int bits, int zero_point) {
  return bits < 4 || (zero_point > 0 && zero_point <= 32) ? 4 : bits;
}

template <int Bits>
struct Dot;

template <>
struct Dot<4> {
  using Codes = U32;
  static Codes prepare(U32 codes) { return codes; }
  static constexpr int kTileSums = kTilePairs;
  static constexpr int kDirectRows = kDirectPairRows;

  I32 pairs;
  void start(I32 offset) { pairs = offset; }
  void add(int /*quad*/, Codes codes, const int8_t* activations) {
    pairs = add_pairs(pairs, multiply_bytes(codes, activations));
  }
  // Returns sum + the result times a factor, which is in both halves of each lane.
  I32 add_to(I32 sum, I32 factors) const { return dot_pairs(sum, pairs, factors); }
  I32 finish(I32 /*offset*/) const { return add_to(I32{}, kOnes); }
};

// Sums 5-bit codes that have no zero point, in a pair for each half of a block.
template <>
struct Dot<5> : Dot<4> {
  Dot<4> earlier;
  void add(int quad, Codes codes, const int8_t* activations) {
    if (quad == 4) {
      earlier.pairs = pairs;
      start(I32{});
    }
    Dot<4>::add(quad, codes, activations);
  }
  I32 add_to(I32 sum, I32 factors) const {
    return Dot<4>::add_to(earlier.add_to(sum, factors), factors);
  }
  I32 finish(I32 /*offset*/) const { return add_to(I32{}, kOnes); }
};

// Sums 7-bit codes, whose products fill an int16 and so are widened at each quad.
template <>
struct Dot<7> : Dot<4> {
  I32 total;
  void start(I32 offset) { total = dot_pairs(I32{}, offset, kOnes * (64 / offset_factor(64))); }
  void add(int /*quad*/, Codes codes, const int8_t* activations) {
    total = dot_pairs(total, multiply_bytes(codes, activations), kOnes);
  }
  I32 add_to(I32 sum, I32 factors) const { return add_product(sum, total, factors >> 16); }
  I32 finish(I32 /*offset*/) const { return total; }
};

// Sums 8-bit codes. Two full 8-bit products overflow an int16, so each half of a code has a sum of
// its own. That is as many instructions as moving the sign to the activation, but fewer of them
// multiply.
template <>
struct Dot<8> {
  struct Codes {
    U32 low, high;
  };
  static Codes prepare(U32 codes) { return {codes & 0x0f0f0f0f, codes >> 4 & 0x0f0f0f0f}; }
  static constexpr int kTileSums = kTilePairs / 2;
  static constexpr int kDirectRows = kDotRows;

  Dot<4> low, high;
  void start(I32 offset) {
    low.start(I32{});
    high.start(offset);
  }
  void add(int quad, const Codes& codes, const int8_t* activations) {
    low.add(quad, codes.low, activations);
    high.add(quad, codes.high, activations);
  }
  I32 add_to(I32 sum, I32 factors) const {
    using U16 = uint16_t __attribute__((vector_size(sizeof(I32))));
    return high.add_to(low.add_to(sum, factors), (I32)((U16)factors << 4));
  }
  I32 finish(I32 /*offset*/) const { return add_to(I32{}, kOnes); }
};

}  // namespace forerun::FORERUN_ISA
