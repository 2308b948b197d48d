// Implements the vector layer for 64-bit Arm with the dot-product extension. scalar.h defines each
// operation.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace forerun::FORERUN_ISA {

constexpr int kLanes = 4;
using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));

constexpr int kFloatRows = 8;
constexpr int kDotRows = 4;
constexpr int kRuns = 4;
constexpr int kPrefetchDistance = 512;
constexpr int kPrefetchLocality = 3;

inline F32 fma(F32 a, F32 b, F32 c) {
  return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

inline F32 load_f16(const void* source) {
  return (F32)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(source))));
}

inline void store_f16(void* target, F32 values) {
  vst1_u8(static_cast<uint8_t*>(target), vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)values)));
}

inline I32 load_i8(const void* source) {
  int32_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return (I32)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes)))));
}

inline void store_i8(int8_t* target, I32 values) {
  const int16x4_t words = vmovn_s32((int32x4_t)values);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  std::memcpy(target, &bytes, kLanes);
}

inline U32 look_up(U32 table, U32 codes) {
  return (U32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

template <int Size>
U32 look_up_pairs(const uint16_t* table, U32 indices) {
  const auto lane = [&](int i) {
    return table[indices[i] & 0xffff] | uint32_t(table[indices[i] >> 16]) << 16;
  };
  return U32{lane(0), lane(1), lane(2), lane(3)};
}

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

inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + (I32)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

inline I32 add_product(I32 sum, I32 a, I32 b) { return sum + a * b; }

inline bool any(I32 mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
inline int32_t sum_lanes(I32 values) { return vaddvq_s32((int32x4_t)values); }
inline int32_t max_lanes(I32 values) { return vmaxvq_s32((int32x4_t)values); }

constexpr bool kSumsPairs = false;
constexpr int dot_bits(int bits, int /*zero_point*/) { return bits == 8 ? 8 : 7; }

// Sums with the signed dot-product instruction. Both operands are signed. Codes of 8 bits lose
// their zero point (128) to fit, and need no offset.
template <int Bits>
struct Dot {
  using Codes = int8x16_t;
  static Codes prepare(U32 codes) { return (int8x16_t)(Bits == 8 ? codes ^ 0x80808080 : codes); }
  static constexpr int kTileSums = 16;
  static constexpr int kDirectRows = kDotRows;

  int32x4_t total;
  void start(I32 offset) { total = Bits == 8 ? vdupq_n_s32(0) : (int32x4_t)offset; }
  // Adds one quad. One load serves four: the caller's loop is unrolled, so the switch folds away.
  __attribute__((always_inline)) void add(int quad, Codes codes, const int8_t* activations) {
    const int8x16_t quads = vld1q_s8(activations - quad % 4 * 4);
    switch (quad % 4) {
      case 0:
        total = vdotq_laneq_s32(total, codes, quads, 0);
        break;
      case 1:
        total = vdotq_laneq_s32(total, codes, quads, 1);
        break;
      case 2:
        total = vdotq_laneq_s32(total, codes, quads, 2);
        break;
      default:
        total = vdotq_laneq_s32(total, codes, quads, 3);
    }
  }
  I32 finish(I32 /*offset*/) const { return (I32)total; }
};

}  // namespace forerun::FORERUN_ISA
