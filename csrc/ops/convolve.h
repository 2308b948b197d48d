// CONVOLVE is a causal convolution of each channel by itself. Its state is the last few inputs.
// It spans `depth` rows, and has `first` rows between two taps, which meet zeros.
#pragma once

#include "kernels/recurrence.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Convolve {
  static constexpr int kChannels = kConvolvedChannels, kMostEntryFloats = kChannels;
  const Frame* frame;
  const Instruction& op;
  int first = 0, size = 0;  // of the head's channels

  int64_t state_floats() const { return (op.depth - 1) * kChannels; }
  static int64_t entry_floats() { return kChannels; }

  static void validate(const Operands& is, const Instruction& op) {
    const int64_t width = is.per_token(op.input).width;
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.that(op.depth >= 1 && op.depth <= kMaxConvolvedRows && op.first >= 0 &&
                op.first < op.depth && op.size == kChannels &&
                (op.depth + op.first) % (op.first + 1) == 0 &&
                is.vector(op.weight).columns * (op.first + 1) == width * (op.depth + op.first),
            "a convolution's taps do not fit its input");
    if (op.bias != kAbsent) is.has_width(is.plain(op.input), is.vector(op.bias).columns);
    if (op.activation != kAbsent) is.activation(op.activation);
    is.state(op.state, divide_up(width, kChannels) * head_floats(Convolve{nullptr, op}));
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int /*row_end*/) {
    for (int head = int(task.column_begin); head < task.column_end; ++head) {
      const int first = head * kChannels, width = int(frame.buffers[op.input].width);
      Convolve rule = {&frame, op, first, lesser(kChannels, width - first)};
      recur(frame, op, head, rule);
    }
  }

  void prepare(int /*index*/, int64_t row, float* entry) const {
    const float* input = frame->row_of(op.input, row) + first;
    for (int i = 0; i < kChannels; i += kLanes) store(entry + i, load_within(input, i, size, 0));
  }

  void run(const Run& run, float* state, bool keeps) const {
    const int rows = int(op.depth), kept = rows - 1, step = int(op.first) + 1,
              taps = kept / step + 1;
    const float* weights = frame->weights[op.weight].vector() + int64_t(first) * taps;
    const float* bias = op.bias == kAbsent ? nullptr : frame->weights[op.bias].vector() + first;
    alignas(kCacheLine) float by_row[kMaxConvolvedRows][kChannels];
    for (int row = 0; row < rows; ++row) {
      const int weighted = row % step ? 0 : size, tap = row / step;
      for (int i = 0; i < weighted; ++i) by_row[row][i] = weights[i * taps + tap];
      for (int i = weighted; i < kChannels; ++i) by_row[row][i] = 0;
    }
    const float* inputs[kMaxConvolvedRows + kMaxLogged];
    for (int t = 0; t < kept + run.count; ++t) {
      inputs[t] = t < kept ? state + t * kChannels : run.entries[t - kept];
    }
    for (int t = 0; t < run.count; ++t) {
      for (int i = 0; i < size && run.outputs[t]; i += kLanes) {
        F32 sum = bias ? load_within(bias, i, size, 0) : F32{};
        for (int row = 0; row < rows; ++row) {
          sum = fma(load(inputs[t + row] + i), load(by_row[row] + i), sum);
        }
        store(run.outputs[t] + i, op.activation == kAbsent ? sum : activate(op.activation, sum));
      }
    }
    for (int t = 0; t < kept && keeps; ++t) {
      std::memmove(state + t * kChannels, inputs[run.count + t], kChannels * sizeof(float));
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
