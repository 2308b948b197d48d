// Defines single passes over a row of logits. api.h says what each returns.
#pragma once

#include "kernels/api.h"
#include "kernels/vector_math.h"
#include "sampling/draw.h"
#include "sampling/noise.h"

namespace forerun::FORERUN_ISA {

FORERUN_INLINE F32 logits_at(Logits logits, int token) {
  return load_within(logits.values, token, logits.size, -kInfinity);
}

FORERUN_INLINE I32 kept_by(Cut cut, F32 values, int token) {
  return (values > cut.logit) | ((values == cut.logit) & (lane_indices(token) <= cut.token));
}

inline int argmax(Logits logits) {
  F32 peaks = splat(-kInfinity);
  I32 invalid = {};
  for (int token = 0; token < logits.size; token += kLanes) {
    const F32 values = logits_at(logits, token);
    peaks = values > peaks ? values : peaks;
    invalid |= values != values;
  }
  const float peak = largest_lane(peaks);
  if (any(invalid) || peak == kInfinity || peak == -kInfinity) return -1;
  int token = 0;
  while (token < logits.size && !any(logits_at(logits, token) == peak)) token += kLanes;
  while (token < logits.size && logits.values[token] != peak) ++token;
  return token < logits.size ? token : -1;
}

inline double mass(Logits logits, Cut cut, float peak, float sharpness) {
  double total = 0;
  for (int first = 0; first < logits.size; first += kMassRun) {
    total += ordered_sum(first, lesser(first + kMassRun, logits.size), [&](int token) {
      const F32 values = logits_at(logits, token);
      const I32 kept = kept_by(cut, values, token);
      return any(kept) ? (kept ? exp((values - peak) * sharpness) : F32{}) : F32{};
    });
  }
  return total;
}

inline int count(Logits logits, Cut cut) {
  I32 counts = {};
  for (int token = 0; token < logits.size; token += kLanes) {
    counts -= kept_by(cut, logits_at(logits, token), token);
  }
  return sum_lanes(counts);
}

inline int next_above(Logits logits, int token, float floor) {
  while (token < logits.size && !any(logits_at(logits, token) > floor)) token += kLanes;
  while (token < logits.size && !(logits.values[token] > floor)) ++token;
  return lesser(token, logits.size);
}

// Returns the Gumbel-max sample. A cheap upper bound on each token's noise rules out nearly all;
// the rest are scored exactly.
inline int noisy_argmax(Logits logits, Cut cut, int top, float sharpness, NoiseKey key) {
  const float peak = logits.values[top];
  const auto score_of = [&](int token) {
    return (double(logits.values[token]) - peak) * sharpness +
           gumbel(noise_bits(key, uint32_t(token)));
  };
  int winner = top;
  double best = score_of(top);
  for (int first = 0; first < logits.size; first += kLanes) {
    const F32 values = logits_at(logits, first);
    const I32 kept = kept_by(cut, values, first);
    if (!any(kept)) continue;
    const I32 uniform = (I32)to_float((I32)(noise_bits(key, (U32)lane_indices(first)) >> 1));
    const F32 most = most_noise(to_float(uniform));
    const I32 contends = kept & ((values - peak) * sharpness + most >= float(best));
    if (!any(contends)) continue;
    for (int token = first; token < lesser(first + kLanes, logits.size); ++token) {
      if (!contends[token - first]) continue;
      const double score = score_of(token);
      if (score > best || (score == best && token < winner)) {
        best = score;
        winner = token;
      }
    }
  }
  return winner;
}

}  // namespace forerun::FORERUN_ISA
