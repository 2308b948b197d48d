// ROUTE chooses each row's experts and weighs them, as ops/route.h describes. A thread ranks each.
#pragma once

#include "gpu/row_sums.h"
#include "kernels/expert_groups.h"

namespace forerun::gpu::ops {

struct Route {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const int experts = int(frame.buffers[op.input].width);
    const int count = int(frame.buffers[op.output].width / 2);
    const bool is_softmax = op.activation == kAbsent;
    float *powers = work_floats(), *ranked = powers + kMaxExperts;
    int *top = reinterpret_cast<int*>(ranked + kMaxExperts), *ids = top + kMaxExperts;
    static_assert(4 * kMaxExperts * sizeof(float) <= kWorkBytes);
    each_index(experts, [&](int id) {
      const float score = frame.row_of(op.input, row)[id];
      const float power = powers[id] = is_softmax ? score : activate(op.activation, score);
      ranked[id] = op.bias == kAbsent ? power : power + frame.weights[op.bias].vector()[id];
    });
    sync_block();
    if (op.depth) {
      float* of_groups = reinterpret_cast<float*>(ids);
      score_groups(op, ranked, experts, of_groups);
      sync_block();
      keep_best_groups(op, of_groups, experts, ranked);
      sync_block();
    }
    // A NaN ranks first. The ids stay valid, and the peak makes every weight NaN.
    each_index(experts, [&](int id) {
      const float own = ranked[id];
      int rank = 0;
      for (int i = 0; i < experts; ++i) {
        const float other = ranked[i];
        const bool is_tied = own == own ? other == own : other != other;
        rank += is_tied ? i < id : own == own && !(other < own);
      }
      if (rank < count) top[rank] = id;
    });
    sync_block();
    const float peak = ranked[top[0]];
    each_index(experts, [&](int i) {
      if (is_softmax || peak != peak) powers[i] = exp(powers[i] - peak);
      int place = 0;
      for (int other = 0; other < count && i < count; ++other) place += top[other] < top[i];
      if (i < count) ids[place] = top[i];
    });
    sync_block();
    if (warp_index() * kWarpLanes >= count) return;
    const float mass =
        op.size      ? ordered_sum(count, [&](int i) { return powers[ids[i]]; }) + float(op.epsilon)
        : is_softmax ? ordered_sum(experts, [&](int i) { return powers[i]; })
                     : 1.0f;
    float* routes = frame.row_of(op.output, row);
    each_index(count, [&](int i) {
      const float weight = powers[ids[i]] / mass * float(op.scalar);
      routes[i] = float(ids[i]);
      routes[count + i] =
          op.weight == kAbsent ? weight : weight * frame.weights[op.weight].vector()[ids[i]];
    });
  }
};

}  // namespace forerun::gpu::ops
