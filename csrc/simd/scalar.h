// Implements the portable vector layer, which defines what every other one must compute.
#pragma once

#include <cstdint>
#include <cstring>

namespace forerun::scalar {

constexpr int kLanes = 4;
using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));

// These tile shapes fit the registers. They never change a result.
constexpr int kFloatRows = 4;  // rows of a float product, on two vectors of channels
constexpr int kDotRows = 2;    // rows of an integer product
// A product of one or two rows reads so many runs of weights side by side, since one stream cannot
// fill the bus, and prefetches so many bytes ahead in each.
constexpr int kRuns = 2, kPrefetchDistance = 512;
constexpr int kPrefetchLocality = 3;  // 3 fetches into the first cache level, and 2 the second

// Returns a * b + c, rounded once.
inline F32 fma(F32 a, F32 b, F32 c) {
  const auto lane = [&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); };
  return F32{lane(0), lane(1), lane(2), lane(3)};
}

inline F32 load_f16(const void* source) {
  uint16_t halves[kLanes];
  std::memcpy(halves, source, sizeof halves);
  const U32 bits = {halves[0], halves[1], halves[2], halves[3]};
  const U32 magnitude = bits & 0x7fff;
  const U32 normal = (magnitude << 13) + (112u << 23);
  const U32 subnormal = (U32)(__builtin_convertvector((I32)magnitude, F32) * 0x1p-24f);
  const U32 special = normal | 0x7f800000;
  const U32 widened = magnitude < 0x400 ? subnormal : (magnitude < 0x7c00 ? normal : special);
  return (F32)(widened | (bits & 0x8000) << 16);
}

// Stores float16, rounded to nearest even. The caller keeps values within +-65504, or NaN.
inline void store_f16(void* target, F32 values) {
  const U32 magnitude = (U32)values & 0x7fffffff;
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are spaced like subnormal halves, so the addition does the rounding.
  const U32 subnormal = (U32)((F32)magnitude + 0.5f) - (126u << 23);
  const U32 finite = magnitude < (113u << 23) ? subnormal : normal;
  const U32 bits = (magnitude > 0x7f800000 ? U32{} + 0x7e00 : finite) | ((U32)values >> 31 << 15);
  for (int i = 0; i < kLanes; ++i) static_cast<uint16_t*>(target)[i] = uint16_t(bits[i]);
}

inline I32 load_i8(const void* source) {
  const int8_t* bytes = static_cast<const int8_t*>(source);
  return I32{bytes[0], bytes[1], bytes[2], bytes[3]};
}

// Stores each lane as one byte. The caller keeps values within +-127.
inline void store_i8(int8_t* target, I32 values) {
  for (int i = 0; i < kLanes; ++i) target[i] = int8_t(values[i]);
}

// Replaces each byte of `codes`, which is below 16, by that byte of `table`. A wider table repeats.
inline U32 look_up(U32 table, U32 codes) {
  uint8_t entries[16], bytes[16];
  std::memcpy(entries, &table, sizeof entries);
  std::memcpy(bytes, &codes, sizeof bytes);
  for (uint8_t& byte : bytes) byte = entries[byte];
  std::memcpy(&codes, bytes, sizeof bytes);
  return codes;
}

// Takes each lane for two uint16 below `Size`, and replaces each by that entry of `table`.
template <int Size>
U32 look_up_pairs(const uint16_t* table, U32 indices) {
  const auto lane = [&](int i) {
    return table[indices[i] & 0xffff] | uint32_t(table[indices[i] >> 16]) << 16;
  };
  return U32{lane(0), lane(1), lane(2), lane(3)};
}

// Takes each lane for two uint16, and finds the word of `table` for each. A word is two entries.
inline void look_up_words(const uint16_t* table, U32 indices, U32 (&words)[2]) {
  for (int half = 0; half < 2; ++half) {
    const auto lane = [&](int i) {
      uint32_t word;
      std::memcpy(&word, table + 2 * size_t(indices[i] >> 16 * half & 0xffff), sizeof word);
      return word;
    };
    words[half] = U32{lane(0), lane(1), lane(2), lane(3)};
  }
}

// Takes each lane for two int16, and adds their two products to the sum.
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  const auto low = [](I32 pair) { return (I32)((U32)pair << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// Returns sum + a * b.
inline I32 add_product(I32 sum, I32 a, I32 b) { return sum + a * b; }

inline bool any(I32 mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

inline int32_t sum_lanes(I32 values) { return values[0] + values[1] + values[2] + values[3]; }

inline int32_t max_lanes(I32 values) {
  int32_t largest = values[0];
  for (int i = 1; i < kLanes; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
}

// Says whether sums, offsets and factors are pairs of int16, as pair_sums.h describes.
constexpr bool kSumsPairs = false;

// Returns which Dot serves codes of so many bits. Formats that share one share their kernels.
constexpr int dot_bits(int /*bits*/, int /*zero_point*/) { return 8; }

// A Dot computes, in each lane, the exact sum of (code - zero point) * activation over one scale
// group. A lane of `codes` holds a quad: four unsigned codes of `Bits` bits, one in each byte.
// `offset` is -(zero point) * (the sum of the group's activations). Both start() and finish() get
// it, and a layer adds it in one of them.
template <int Bits>
struct Dot {
  using Codes = U32;
  static Codes prepare(U32 codes) { return codes; }
  static constexpr int kTileSums = 2;  // rows times vectors that fit the registers
  // For up to so many rows, weights are unpacked on the way. For more, they are unpacked once.
  static constexpr int kDirectRows = INT32_MAX;

  I32 total;
  void start(I32 /*offset*/) { total = I32{}; }
  // Adds one quad. `quad` counts the calls since start(), for layers that widen sums now and then.
  void add(int /*quad*/, Codes codes, const int8_t* activations) {
    for (int k = 0; k < 4; ++k) total += (I32)(codes >> (8 * k) & 0xff) * int32_t(activations[k]);
  }
  I32 finish(I32 offset) const { return total + offset; }
};

}  // namespace forerun::scalar
