// Computes Gumbel noise as a pure function of (seed, sample index, position, token id).
#pragma once

#include "kernels/api.h"
#include "kernels/scalar_math.h"

namespace forerun {

// Hashes 64 bits. The multipliers are SplitMix64's (Steele, Lea and Flood).
static inline uint64_t scramble64(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

static inline NoiseKey noise_key(uint64_t seed, uint64_t sample, uint64_t position) {
  const uint64_t bits = scramble64(scramble64(scramble64(seed) ^ sample) ^ position);
  return {uint32_t(bits), uint32_t(bits >> 32)};
}

// Hashes one uint32 or a vector of them. The multipliers are lowbias32's (Wellons).
template <class Bits>
static inline Bits scramble32(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

template <class Bits>
static inline Bits noise_bits(NoiseKey key, Bits token) {
  return scramble32(scramble32(token + key.first) ^ key.second);
}

// Returns Gumbel noise: -log(-log(1 - v)) with v = (bits + 0.5) / 2^32, which is at most -log(v).
static inline double gumbel(uint32_t bits) {
  return -natural_log(-natural_log(1 - (bits + 0.5) * 0x1p-32));
}

// Returns a bound on gumbel(bits), from the bits of float(bits >> 1) read as a number. Those give a
// lower bound on its logarithm.
template <class Floats>
static inline Floats most_noise(Floats pattern) {
  return (158.01f - pattern * 0x1p-23f) * float(kLn2);
}

}  // namespace forerun
