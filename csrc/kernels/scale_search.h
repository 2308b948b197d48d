// Searches for a group's quantization scale. A lane is a candidate, so no sum crosses lanes.
#pragma once

#include "kernels/api.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA {

// Returns the best of several candidate scales. A candidate puts the largest weight near the longer
// end of the codes [least, most], perhaps past it. Its codes then get their least-squares scale,
// and the smallest error wins.
inline float best_scale(const float* values, int size, int least, int most) {
  constexpr int kCandidates = 16;
  float peak = 0, squares = 0;
  for (int i = 0; i < size; ++i) {
    if (__builtin_fabsf(values[i]) > __builtin_fabsf(peak)) peak = values[i];
  }
  if (__builtin_fabsf(peak) < 1e-30f) return 0;
  const float inverse = 1 / peak;
  for (int i = 0; i < size; ++i) squares += values[i] * inverse * (values[i] * inverse);

  float scales[kCandidates], fits[kCandidates];
  for (int first = 0; first < kCandidates; first += kLanes) {
    const float spacing = least < -16 ? 0.25f : 0.125f;
    const F32 ends = float(least) + (to_float(lane_indices(first)) - 7.0f) * spacing;
    F32 products = {}, norms = {};
    for (int i = 0; i < size; ++i) {
      const float value = values[i] * inverse;
      F32 code = (ends * value + kRounder) - kRounder;
      code = code < float(least) ? splat(float(least)) : code;
      code = code > float(most) ? splat(float(most)) : code;
      // Errors in large weights cost a model more than their size says.
      const F32 weighted = code * __builtin_sqrtf(squares / float(size) + value * value);
      products = fma(weighted, splat(value), products);
      norms = fma(weighted, code, norms);
    }
    store(scales + first, products / norms);
    store(fits + first, products / norms * products);
  }
  int best = 0;
  for (int i = 1; i < kCandidates; ++i) best = fits[i] > fits[best] ? i : best;
  return scales[best] * peak;
}

}  // namespace forerun::FORERUN_ISA
