// Computes CONVOLVE, as ops/convolve.h does. A thread takes one channel through a span.
#pragma once

#include "gpu/recurrence.h"
#include "kernels/lane_math.h"

namespace forerun::gpu {

class Convolution {
 public:
  static FORERUN_INLINE void run(const Frame& frame, const Instruction& op) {
    const int width = int(frame.buffers[op.input].width), kept = int(op.depth) - 1;
    const int skipped = int(schedule().first_block) * num_spans(frame) % num_blocks();
    const int block = (block_index() + num_blocks() - skipped) % num_blocks();
    FORERUN_NO_UNROLL
    for (int i = block * kThreads + thread_index(); i < num_spans(frame) * width;
         i += num_blocks() * kThreads) {
      const int channel = i % width;
      const HeadSpan own(frame, op, i / width, channel / kChannels, kept * kChannels, kChannels);
      Convolution rule(frame, op, own, channel);
      own.run(rule);
    }
  }

  FORERUN_INLINE void load(const float* state) {
    each_kept([&](float& input, int place) { input = state ? state[place] : 0; });
  }

  FORERUN_INLINE void store(float* state) {
    each_kept([&](float& input, int place) { state[place] = input; });
  }

  FORERUN_INLINE void advance(int begin, int end, bool logs) {
    const auto read = [&](int position) {
      const int row = own_.row_at(position);
      return *(row < 0 ? own_.replayed(position) + channel_ % kChannels
                       : frame_.row_of(op_.input, row) + channel_);
    };
    in_batches<4>(begin, end, 1, read, [&](int position, float input) {
      float sum = bias_;
      inputs_[kRows - 1] = input;
      unrolled<kRows>([&](int i) { sum = i < first_ ? sum : fma(inputs_[i], weights_[i], sum); });
      unrolled<kRows - 1>([&](int i) { inputs_[i] = inputs_[i + 1]; });
      const int row = own_.row_at(position);
      if (row < 0) return;
      if (logs) own_.logged(position)[channel_ % kChannels] = input;
      frame_.row_of(op_.output, row)[channel_] =
          op_.activation == kAbsent ? sum : activate(op_.activation, sum);
    });
  }

 private:
  static constexpr int kChannels = kConvolvedChannels, kRows = kMaxConvolvedRows;

  FORERUN_INLINE Convolution(const Frame& frame, const Instruction& op, const HeadSpan& own,
                             int channel)
      : frame_(frame),
        op_(op),
        own_(own),
        channel_(channel),
        first_(kRows - int(op.depth)),
        bias_(op.bias == kAbsent ? 0 : frame.weights[op.bias].vector()[channel]) {
    const int step = int(op.first) + 1;
    const float* tap =
        frame.weights[op.weight].vector() + channel * ((kRows - 1 - first_) / step + 1);
    int next = first_;
    unrolled<kRows>([&](int i) {
      weights_[i] = i == next ? *tap : 0;
      if (i == next) ++tap, next += step;
    });
  }

  // Calls body(an earlier input, its place in a state) for each.
  template <class Body>
  FORERUN_INLINE void each_kept(Body body) {
    unrolled<kRows - 1>([&](int i) {
      if (i >= first_) body(inputs_[i], (i - first_) * kChannels + channel_ % kChannels);
    });
  }

  const Frame& frame_;
  const Instruction& op_;
  const HeadSpan& own_;
  const int channel_, first_;  // The taps are the last of these arrays, from `first_` on.
  const float bias_;
  float weights_[kRows], inputs_[kRows] = {};
};

}  // namespace forerun::gpu
