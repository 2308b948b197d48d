// LAYER_NORM gives each row the mean 0 and the variance 1, and then a weight and a bias.
#pragma once

#include "gpu/row_sums.h"

namespace forerun::gpu::ops {

struct LayerNorm {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const int size = int(frame.buffers[op.output].width);
    const float* input = frame.row_of(op.input, row);
    const float* weight = frame.weights[op.weight].vector();
    const float* bias = frame.weights[op.bias].vector();
    const float mean = *row_sums(
        1, size, work_floats(), [&](int, int i) { return input[i]; },
        [&](float sum) { return sum / float(size); });
    const float normaliser = *row_sums(
        1, size, work_floats() + 1,
        [&](int, int i) { return (input[i] - mean) * (input[i] - mean); },
        [&](float squares) { return normaliser_of(squares, size, float(op.scalar)); });
    fill_each(frame.row_of(op.output, row), size,
              [&](int i) { return (input[i] - mean) * normaliser * weight[i] + bias[i]; });
  }
};

}  // namespace forerun::gpu::ops
