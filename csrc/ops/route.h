// ROUTE chooses each row's experts by their scores, and weighs them. Ties go to the lowest id. The
// ids are valid whatever the scores are, and a NaN among those makes every weight NaN.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Route : Rowwise<Route> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &scores = is.plain(op.input), &routes = is.plain(op.output);
    is.that(scores.width <= kMaxExperts && routes.width % 2 == 0 &&
                routes.width / 2 <= scores.width && routes.selected == scores.selected,
            "the routes do not fit their scores");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int experts = int(frame.buffers[op.input].width);
    const int count = int(frame.buffers[op.output].width / 2);
    const float* scores = frame.row_of(op.input, row);
    int top[kMaxExperts + 1], found = 0;  // by falling score
    bool has_nan = false;
    for (int id = 0; id < experts; ++id) {
      int place = found;
      for (; place > 0 && scores[id] > scores[top[place - 1]]; --place) top[place] = top[place - 1];
      top[place] = id;
      found += found < count;
      has_nan |= scores[id] != scores[id];
    }
    const float peak = has_nan ? __builtin_nanf("") : scores[top[0]];

    float *ids = frame.row_of(op.output, row), *weights = ids + count;
    for (int i = 0; i < count; ++i) {
      int rank = 0;
      for (int other = 0; other < count; ++other) rank += top[other] < top[i];
      ids[rank] = float(top[i]);
      weights[rank] = scores[top[i]];
    }
    const float* among = op.size ? weights : scores;
    const int size = op.size ? count : experts;
    const float mass = ordered_sum(
        0, size, [&](int i) { return exp(load_within(among, i, size, -kInfinity) - peak); });
    for (int i = 0; i < count; i += kLanes) {
      store_within(weights, i, count, exp(load_within(weights, i, count, 0) - peak) / mass);
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
