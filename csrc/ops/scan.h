// SCAN is a recurrence whose state is a matrix for each head, [key feature][value feature]:
//
//   step = softplus(second + bias)       state = exp(weight * step) * state + key * update
//   output = query . state
//
// With strengths it is the gated delta rule: update = sigmoid(strength) * (value - key . the
// decayed state), and keys and queries are normalized. Without, it is Mamba-2: update = step *
// value, with the step kept within [epsilon, scalar], and the output gains gate * value.
//
// `table` has the first column of each head's key and query. A lane is a value feature, and the
// state lies in strips of a few of those, which stay in the first cache level.
#pragma once

#include "kernels/recurrence.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Scan {
  static constexpr int kStrip = 32, kVectors = lesser(kStrip / kLanes, 2);
  // These are places in an entry. The key is last.
  static constexpr int kDecay = 0, kStrength = 1, kValue = 16;
  static constexpr int kMostEntryFloats = kValue + 2 * kMaxStateDim;
  using Queries = float[kMaxLogged][kMaxStateDim];
  const Frame* frame;
  const Instruction& op;
  int64_t head = 0;
  Queries* queries = nullptr;

  int padded_size() const { return int(round_up(op.size, kStrip)); }
  int padded_depth() const { return int(round_up(op.depth, 16)); }
  int64_t state_floats() const { return padded_size() * padded_depth(); }
  int64_t entry_floats() const { return kValue + padded_size() + padded_depth(); }
  bool is_delta() const { return op.strengths != kAbsent; }
  float of_head(int64_t weight) const { return frame->weights[weight].vector()[head]; }

  static void validate(const Operands& is, const Instruction& op) {
    is.that(op.size >= 1 && op.size <= kMaxStateDim && op.depth >= 1 && op.depth <= kMaxStateDim,
            "a recurrent head's size is out of range");
    const int64_t heads = is.per_token(op.second).width, width = is.per_token(op.keys).width;
    is.has_width(is.per_token(op.input), heads * op.size);
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.same_shape(is.plain(op.keys), is.plain(op.queries));
    if (op.strengths != kAbsent) is.same_shape(is.plain(op.strengths), is.plain(op.second));
    for (int64_t each :
         {op.weight, op.bias, op.table, op.strengths == kAbsent ? op.gate : op.bias}) {
      is.has_width(is.plain(op.second), is.vector(each).columns);
    }
    for (int64_t head = 0; head < heads; ++head) {
      const float column = is.vector(op.table).vector()[head];
      is.that(column >= 0 && column <= float(width - op.depth), "a head has no key");
    }
    is.state(op.state, heads * head_floats(Scan{nullptr, op}));
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int /*row_end*/) {
    alignas(kCacheLine) Queries queries;
    for (int64_t head = task.column_begin; head < task.column_end; ++head) {
      Scan rule = {&frame, op, head, &queries};
      recur(frame, op, head, rule);
    }
  }

  void prepare(int index, int64_t row, float* entry) const {
    const int size = int(op.size), depth = int(op.depth), column = int(of_head(op.table));
    const auto copy = [](const float* source, int count, int padded, float factor, float* target) {
      for (int i = 0; i < padded; i += kLanes) {
        store(target + i, load_within(source, i, count, 0) * factor);
      }
    };
    const auto copy_features = [&](int64_t buffer, float weight, float* target) {
      const float* source = frame->row_of(buffer, row) + column;
      const float squares = is_delta() ? (sum_of_squares(source, depth) + 1e-6f) * weight : 1.0f;
      copy(source, depth, padded_depth(), 1.0f / square_root(squares), target);
    };
    copy_features(op.queries, float(depth), (*queries)[index]);
    copy_features(op.keys, 1, entry + kValue + padded_size());
    copy(frame->row_of(op.input, row) + head * size, size, padded_size(), 1, entry + kValue);

    float step = softplus(splat(frame->row_of(op.second, row)[head] + of_head(op.bias)))[0];
    if (is_delta()) {
      const F32 strength = splat(frame->row_of(op.strengths, row)[head]);
      entry[kStrength] = activate(Activation::kSigmoid, strength)[0];
    } else {
      entry[kStrength] = step = lesser(greater(step, float(op.epsilon)), float(op.scalar));
    }
    entry[kDecay] = exp(splat(step * of_head(op.weight)))[0];
  }

  void run(const Run& run, float* state, bool keeps) const {
    alignas(kCacheLine) float copy[kMaxStateDim * kStrip];
    for (int first = 0; first < op.size; first += kStrip, state += padded_depth() * kStrip) {
      float* strip = keeps ? state : copy;
      for (int t = 0; t < run.count; ++t) {
        const float* key = run.entries[t] + kValue + padded_size();
        for (int lane = 0; lane < kStrip; lane += kVectors * kLanes) {
          advance((t ? strip : state) + lane, strip + lane, first + lane, run.entries[t], key,
                  run.outputs[t] ? (*queries)[t] : key, run.outputs[t]);
        }
      }
    }
  }

  // Takes some value features of the state one token further. Sums over the key's features are
  // made in two halves, the even and the odd, to have enough of them in flight.
  FORERUN_INLINE void advance(const float* before, float* after, int feature, const float* entry,
                              const float* key, const float* query, float* output) const {
    const int depth = padded_depth();
    const auto each_part = [&](auto body) FORERUN_ALWAYS {
      for (int i = 0; i < depth; i += 4) {
        FORERUN_UNROLL
        for (int j = 0; j < 4 * kVectors; ++j) {
          const int v = j % kVectors, index = i + j / kVectors;
          body(j / kVectors % 2, v, index, index * kStrip + v * kLanes);
        }
      }
    };
    const F32 decay = splat(entry[kDecay]);
    F32 recalled[2][kVectors] = {}, updates[kVectors], results[2][kVectors] = {};
    if (is_delta()) {
      each_part([&](int half, int v, int i, int at) FORERUN_ALWAYS {
        recalled[half][v] = fma(load(before + at), splat(key[i]), recalled[half][v]);
      });
    }
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 value = load(entry + kValue + feature + v * kLanes);
      updates[v] = (value - (recalled[0][v] + recalled[1][v]) * decay) * entry[kStrength];
      if (!is_delta()) results[0][v] = value * of_head(op.gate);
    }
    each_part([&](int half, int v, int i, int at) FORERUN_ALWAYS {
      const F32 next = fma(updates[v], splat(key[i]), load(before + at) * decay);
      results[half][v] = fma(next, splat(query[i]), results[half][v]);
      store(after + at, next);
    });
    if (!output) return;
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store_within(output, feature + v * kLanes, int(op.size), results[0][v] + results[1][v]);
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
