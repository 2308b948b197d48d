// Defines the functions of whole rows and heads that several of the CPU's kernels use.
#pragma once

#include "kernels/lane_math.h"

namespace forerun::FORERUN_ISA {

inline float sum_of_squares(const float* values, int size) {
  return row_sum(size, [&](int index) {
    const F32 value = load_within(values, index, size, 0);
    return value * value;
  });
}

// Returns 1 / sqrt(mean(values^2) + epsilon).
inline float inverse_rms(const float* values, int size, float epsilon) {
  return normaliser_of(sum_of_squares(values, size), size, epsilon);
}

// Turns the pairs (i, i + half) of a head by `angles`, which is [cos x half][sin x half].
// Features past the pairs are copied.
inline void rotate_head(const float* head, int head_dim, const float* angles, int half,
                        float* target) {
  for (int i = 0; i < half; i += kLanes) {
    const F32 cos = load_within(angles, i, half, 0), sin = load_within(angles + half, i, half, 0);
    const F32 first = load_within(head, i, half, 0), second = load_within(head + half, i, half, 0);
    store_within(target, i, half, first * cos - second * sin);
    store_within(target + half, i, half, second * cos + first * sin);
  }
  for (int i = 2 * half; i < head_dim; ++i) target[i] = head[i];
}

}  // namespace forerun::FORERUN_ISA
