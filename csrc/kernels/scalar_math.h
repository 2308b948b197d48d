// Defines double-precision functions from + - * / alone, since the C library's differ by platform.
#pragma once

#include <cstdint>
#include <cstring>

namespace forerun {

constexpr double kLn2 = 0.6931471805599453;

// Returns the natural logarithm of a positive normal number.
static inline double natural_log(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  int exponent = int(bits >> 52) - 1023;
  bits = (bits & ((1ull << 52) - 1)) | 1023ull << 52;
  double mantissa;
  memcpy(&mantissa, &bits, sizeof bits);
  if (mantissa > 1.4142135623730951) {
    mantissa *= 0.5;
    ++exponent;
  }
  const double ratio = (mantissa - 1) / (mantissa + 1);  // log(mantissa) = 2 atanh(ratio)
  double series = 0;
  for (int odd = 19; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
  return exponent * kLn2 + 2 * ratio * series;
}

struct CosSin {
  double cos, sin;
};

// Returns the cosine and sine, good to float32 precision for angles up to about 1e8.
static inline CosSin cos_sin(double angle) {
  constexpr double kHalfPi = 1.5707963267948966;
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const double shifted = angle * (1 / kHalfPi) + kRounder;
  uint64_t quadrant;
  memcpy(&quadrant, &shifted, sizeof quadrant);
  const double rest = angle - (shifted - kRounder) * kHalfPi;
  double cos = 1, sin = 1;
  for (int n = 12; n > 0; n -= 2) {
    cos = 1 - cos * (rest * rest) * (1.0 / (n * (n - 1)));
    sin = 1 - sin * (rest * rest) * (1.0 / (n * (n + 1)));
  }
  sin *= rest;
  const CosSin turned = quadrant & 1 ? CosSin{-sin, cos} : CosSin{cos, sin};
  return quadrant & 2 ? CosSin{-turned.cos, -turned.sin} : turned;
}

}  // namespace forerun
