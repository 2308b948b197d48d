// ROUTE chooses each row's experts by their scores, and weighs them. Ties go to the lowest id. The
// ids are valid whatever the scores are, and a NaN among those makes every weight NaN.
//
// An expert's weight is exp(score) or, with an activation, that of its score. It is divided by the
// sum for the chosen experts, plus epsilon, if `size` is set. If not, only exp(score) is divided,
// by the sum for all. At last it is multiplied by scalar, and by the expert's value in any weight.
// Any bias counts only for the choice. With a `depth`, that is made in groups.
#pragma once

#include "kernels/expert_groups.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA::ops {

struct Route : Rowwise<Route> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &scores = is.plain(op.input), &routes = is.plain(op.output);
    is.that(scores.width <= kMaxExperts && routes.width % 2 == 0 &&
                routes.width / 2 <= scores.width && routes.selected == scores.selected,
            "the routes do not fit their scores");
    is.that(!op.depth || (op.depth > 0 && scores.width % op.depth == 0),
            "the experts are not whole groups");
    if (op.activation != kAbsent) is.activation(op.activation);
    for (int64_t each : {op.weight, op.bias}) {
      if (each != kAbsent) is.has_width(scores, is.vector(each).columns);
    }
  }

  // Writes the ids of the `count` top scores, rising. Returns the top one, or any NaN.
  static float choose(const float* scores, int experts, int count, int* ids) {
    int top[kMaxExperts + 1], found = 0;  // by falling score
    bool has_nan = false;
    top[0] = 0;
    for (int id = 0; id < experts; ++id) {
      int place = found;
      for (; place > 0 && scores[id] > scores[top[place - 1]]; --place) top[place] = top[place - 1];
      top[place] = id;
      found += found < count;
      has_nan |= scores[id] != scores[id];
    }
    for (int i = 0; i < count; ++i) {
      int rank = 0;
      for (int other = 0; other < count; ++other) rank += top[other] < top[i];
      ids[rank] = top[i];
    }
    return has_nan ? __builtin_nanf("") : scores[top[0]];
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int experts = int(frame.buffers[op.input].width);
    const int count = int(frame.buffers[op.output].width / 2);
    const bool is_softmax = op.activation == kAbsent;
    float powers[kMaxExperts], ranked[kMaxExperts];
    for (int i = 0; i < experts; i += kLanes) {
      F32 score = load_within(frame.row_of(op.input, row), i, experts, 0);
      if (!is_softmax) score = activate(op.activation, score);
      store(powers + i, score);
      if (op.bias != kAbsent) score += load_within(frame.weights[op.bias].vector(), i, experts, 0);
      store(ranked + i, score);
    }
    if (op.depth) {
      float of_groups[kMaxExperts];
      score_groups(op, ranked, experts, of_groups);
      keep_best_groups(op, of_groups, experts, ranked);
    }
    int ids[kMaxExperts];
    const float peak = choose(ranked, experts, count, ids);
    for (int i = 0; i < experts && (is_softmax || peak != peak); i += kLanes) {
      store(powers + i, exp(load(powers + i) - peak));
    }

    float *routes = frame.row_of(op.output, row), *weights = routes + count;
    for (int i = 0; i < count; ++i) {
      routes[i] = float(ids[i]);
      weights[i] = powers[ids[i]];
    }
    const auto sum = [](const float* values, int size) {
      return ordered_sum(0, size, [&](int i) { return load_within(values, i, size, 0); });
    };
    const float mass = op.size      ? sum(weights, count) + float(op.epsilon)
                       : is_softmax ? sum(powers, experts)
                                    : 1.0f;
    for (int i = 0; i < count; ++i) {
      weights[i] = weights[i] / mass * float(op.scalar);
      if (op.weight != kAbsent) weights[i] *= frame.weights[op.weight].vector()[ids[i]];
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
