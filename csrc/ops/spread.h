// SPREAD gives each of several residual streams a row, under a gate of its own.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Spread : Rowwise<Spread> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &input = is.plain(op.input), &gates = is.plain(op.strengths);
    is.has_width(is.plain(op.output), input.width * gates.width);
    is.that(input.width % kLogicalLanes == 0 && input.selected == gates.selected &&
                input.selected == is.plain(op.output).selected,
            "the streams are not whole vectors");
    if (op.second != kAbsent) is.same_shape(is.plain(op.second), is.plain(op.output));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int size = int(frame.buffers[op.input].width);
    const float *x = frame.row_of(op.input, row), *gates = frame.row_of(op.strengths, row);
    const float* residual = op.second == kAbsent ? nullptr : frame.row_of(op.second, row);
    for (int stream = 0; stream < frame.buffers[op.strengths].width; ++stream) {
      const F32 gain = activate(Activation::kSigmoid, splat(gates[stream])) * float(op.scalar);
      fill_vectors(frame.row_of(op.output, row) + stream * size, size, [&](int i) {
        return fma(load(x + i), gain, residual ? load(residual + stream * size + i) : F32{});
      });
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
