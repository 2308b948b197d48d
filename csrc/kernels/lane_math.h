// Defines elementwise functions that give the same bits on every instruction set, and on a GPU.
#pragma once

#include "kernels/target.h"

namespace forerun::FORERUN_ISA {

// Adding this to a small float leaves its nearest integer, ties to even, in the low bits.
constexpr float kRounder = 0x1.8p23f;

FORERUN_INLINE I32 rounded_part(F32 shifted) {
  return bit_cast<I32>(bit_cast<U32>(shifted) - bit_cast<U32>(splat(kRounder)));
}

// Returns e^x, or exactly 0 below -64: products of smaller results would be subnormal, which is
// slow on x86.
FORERUN_INLINE F32 exp(F32 x) {
  x = x > 88.0f ? splat(88.0f) : x;
  const F32 shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const F32 power = shifted - kRounder;
  // ln 2 in two parts, the first of few enough bits that its product is exact.
  const F32 rest = fma(power, splat(-1.42860677e-6f), fma(power, splat(-0.693145752f), x));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  F32 series = splat(1.0f / 5040);
  FORERUN_UNROLL
  for (float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  const F32 scale = bit_cast<F32>((bit_cast<U32>(rounded_part(shifted)) + 127) << 23);
  const I32 vanishes = x < -64.0f;
  return (vanishes ? F32{} : series) * (vanishes ? F32{} : scale);
}

// Returns the standard normal CDF to 1e-7, by formula 7.1.26 of Abramowitz and Stegun for erfc.
FORERUN_INLINE F32 normal_cdf(F32 x) {
  const F32 z = bit_cast<F32>(bit_cast<U32>(x) & 0x7fffffff) * 0.707106781f;
  const F32 t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  F32 series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  FORERUN_UNROLL
  for (float each : kTerms) series = fma(series, t, splat(each));
  const F32 tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

FORERUN_INLINE F32 activate(int64_t activation, F32 x) {
  if (activation == Activation::kGelu) return x * normal_cdf(x);
  if (activation == Activation::kReluSquared) return x < 0.0f ? F32{} : x * x;
  if (activation == Activation::kRelu) return x < 0.0f ? F32{} : x;
  if (activation == Activation::kTanh) return 1.0f - 2.0f / (exp(x + x) + 1.0f);
  // The rest are sigmoids, since (1 + tanh(u)) / 2 = sigmoid(2u).
  const bool is_tanh = activation == Activation::kGeluTanh;
  const F32 gate = is_tanh ? x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)) : x;
  return (activation == Activation::kSigmoid ? splat(1) : x) / (1.0f + exp(-gate));
}

// Returns log(1 + e^x), by the series of log(1 + e) = 2 atanh(e / (2 + e)).
FORERUN_INLINE F32 softplus(F32 x) {
  const F32 power = exp(bit_cast<F32>(bit_cast<U32>(x) | 0x80000000)), z = power / (2.0f + power);
  F32 series = {};
  FORERUN_UNROLL
  for (int n = 15; n > 0; n -= 2) series = fma(series, z * z, splat(2.0f / float(n)));
  return fma(series, z, x > 0.0f ? x : F32{});
}

FORERUN_INLINE F32 within_float16(F32 values) {
  constexpr float kLargestHalf = 65504;
  values = values > kLargestHalf ? splat(kLargestHalf) : values;
  return values < -kLargestHalf ? splat(-kLargestHalf) : values;
}

// Returns what gives values the root mean square 1, from the sum of their squares.
FORERUN_INLINE float normaliser_of(float squares, int size, float epsilon) {
  return 1.0f / square_root(squares / float(size) + epsilon);
}

}  // namespace forerun::FORERUN_ISA
