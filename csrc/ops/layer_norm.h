// LAYER_NORM gives each row the mean 0 and the variance 1, and then a weight and a bias.
#pragma once

#include "kernels/vector_math.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct LayerNorm : Rowwise<LayerNorm> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.has_width(is.plain(op.input), is.vector(op.weight).columns);
    is.has_width(is.plain(op.input), is.vector(op.bias).columns);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int size = int(frame.buffers[op.output].width);
    const float* input = frame.row_of(op.input, row);
    const float* weight = frame.weights[op.weight].vector();
    const float* bias = frame.weights[op.bias].vector();
    const float mean =
        row_sum(size, [&](int i) { return load_within(input, i, size, 0); }) / float(size);
    const auto centered = [&](int i) { return load_within(input, i, size, mean) - mean; };
    const float squares = row_sum(size, [&](int i) { return centered(i) * centered(i); });
    const float normaliser = normaliser_of(squares, size, float(op.scalar));
    fill_row(frame, op, row, [&](int i) {
      return centered(i) * normaliser * load_within(weight, i, size, 0) +
             load_within(bias, i, size, 0);
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
