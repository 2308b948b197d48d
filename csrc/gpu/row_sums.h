// Adds up rows in the order of simd/vector.h's row_sum. Half a warp takes each segment.
#pragma once

#include "gpu/command.h"
#include "kernels/lane_math.h"

namespace forerun::gpu {

// Returns simd/vector.h's ordered_sum of term(i) for i below `size`. Each half of a warp makes its
// own.
template <class Term>
FORERUN_INLINE float ordered_sum(int size, Term term) {
  float sum = 0;
  for (int i = lane_index() % kLogicalLanes; i < size; i += kLogicalLanes) sum += term(i);
  return sum_over<kLogicalLanes>(sum);
}

// Returns finish(the sum of term(group, i) for i below `size`) for each group. The results lie in
// `room`, which needs one float for each group and one for each of its segments.
template <class Term, class Finish>
FORERUN_INLINE const float* row_sums(int groups, int size, float* room, Term term, Finish finish) {
  constexpr int kTerms = kSegmentValues / kLogicalLanes;
  const int segments = int(divide_up(size, kSegmentValues)), count = groups * segments;
  const int lane = lane_index() % kLogicalLanes;
  float* parts = room + groups;
  FORERUN_NO_UNROLL
  for (int pair = 2 * warp_index(); pair < count; pair += 2 * kWarps) {
    const int item = pair + lane_index() / kLogicalLanes;
    const int group = lesser(item, count - 1) / segments;
    const int first = item % segments * kSegmentValues + lane;
    float terms[kTerms], sum = 0;
    unrolled<kTerms>(
        [&](int i) { terms[i] = term(group, lesser(first + i * kLogicalLanes, size - 1)); });
    unrolled<kTerms>([&](int i) { sum += first + i * kLogicalLanes < size ? terms[i] : 0; });
    sum = sum_over<kLogicalLanes>(sum);
    if (lane == 0 && item < count) parts[item] = sum;
  }
  sync_block();
  each_index(groups, [&](int group) {
    float total = 0;
    for (int i = 0; i < segments; ++i) total += parts[group * segments + i];
    room[group] = finish(total);
  });
  sync_block();
  return room;
}

// Returns what gives each group of `size` values the root mean square 1.
FORERUN_INLINE const float* normalisers(const float* values, int groups, int size, int stride,
                                        float epsilon, float* room) {
  const auto square = [&](int group, int i) {
    const float value = values[group * stride + i];
    return value * value;
  };
  return row_sums(groups, size, room, square,
                  [&](float squares) { return normaliser_of(squares, size, epsilon); });
}

// Asks for a vector of weights, which no step finds in a cache, while other work goes on.
FORERUN_INLINE void prefetch_vector(const Weight& weight) {
  constexpr int kLineFloats = 32;
  each_index(int(divide_up(weight.columns, kLineFloats)),
             [&](int line) { prefetch(weight.vector() + line * kLineFloats); });
}

}  // namespace forerun::gpu
