// SCALE_BY_WEIGHT multiplies by a factor that the checkpoint holds.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct ScaleByWeight : Rowwise<ScaleByWeight> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.that(is.vector(op.weight).columns == 1, "a factor is one value");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* x = frame.row_of(op.input, row);
    const float factor = *frame.weights[op.weight].vector();
    fill_row(frame, op, row, [&](int i) { return load(x + i) * factor; });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
