// SCALE_ROWS multiplies each row by a factor of its own.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct ScaleRows : Rowwise<ScaleRows> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.has_width(is.plain(op.second), 1);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* x = frame.row_of(op.input, row);
    const float factor = *frame.row_of(op.second, row);
    fill_row(frame, op, row, [&](int i) { return load(x + i) * factor; });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
