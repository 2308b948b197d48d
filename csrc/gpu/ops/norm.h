// NORM is RMSNorm, over each run of columns that is as long as its weight, or else of `size`.
#pragma once

#include "gpu/row_sums.h"

namespace forerun::gpu::ops {

struct Norm {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& weight = frame.weights[op.weight];
    const int width = int(frame.buffers[op.output].width), period = int(weight.columns);
    const int size = op.size ? int(op.size) : period;
    const float *input = frame.row_of(op.input, row), *gains = weight.vector();
    const float* bias = op.bias == kAbsent ? nullptr : frame.weights[op.bias].vector();
    prefetch_vector(weight);
    const float* factors =
        normalisers(input, width / size, size, size, float(op.scalar), work_floats());
    fill_each(frame.row_of(op.output, row), width, [&](int i) {
      const float normed = input[i] * factors[i / size] * gains[i % period];
      return bias ? normed + bias[i % period] : normed;
    });
  }
};

}  // namespace forerun::gpu::ops
