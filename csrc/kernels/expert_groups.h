// Keeps a row's choice of experts within the best of their groups, on the CPU and on a GPU.
//
// A ROUTE has `depth` groups, and keeps `first` of them. A group's score is its best expert's or,
// with an activation, the sum for its best two. Ties go to the lowest group.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA {

FORERUN_INLINE void score_groups(const Instruction& op, const float* scores, int experts,
                                 float* of_groups) {
  const int size = experts / int(op.depth);
  each_index(int(op.depth), [&](int group) {
    float best = -kInfinity, second = -kInfinity;
    for (int id = group * size; id < (group + 1) * size; ++id) {
      if (scores[id] > second) second = lesser(best, scores[id]), best = greater(best, scores[id]);
    }
    of_groups[group] = op.activation == kAbsent ? best : best + second;
  });
}

// Gives the experts of all other groups the lowest score. A NaN stays, to spoil the weights.
FORERUN_INLINE void keep_best_groups(const Instruction& op, const float* of_groups, int experts,
                                     float* scores) {
  const int groups = int(op.depth), size = experts / groups;
  each_index(groups, [&](int own) {
    int rank = 0;
    for (int other = 0; other < groups; ++other) {
      rank +=
          of_groups[other] > of_groups[own] || (of_groups[other] == of_groups[own] && other < own);
    }
    for (int id = own * size; id < (own + 1) * size && rank >= op.first; ++id) {
      if (scores[id] == scores[id]) scores[id] = -kInfinity;
    }
  });
}

}  // namespace forerun::FORERUN_ISA
