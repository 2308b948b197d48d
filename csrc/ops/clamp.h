// CLAMP keeps each value between two bounds. NaN stays NaN.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Clamp : Rowwise<Clamp> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.that(is.vector(op.weight).columns == 1 && is.vector(op.bias).columns == 1,
            "a bound is not one value");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const F32 least = splat(*frame.weights[op.weight].vector());
    const F32 most = splat(*frame.weights[op.bias].vector());
    const float* x = frame.row_of(op.input, row);
    fill_row(frame, op, row, [&](int i) {
      const F32 raised = load(x + i) < least ? least : load(x + i);
      return raised > most ? most : raised;
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
