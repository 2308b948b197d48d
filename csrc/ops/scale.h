// SCALE multiplies each value by a constant.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Scale : Rowwise<Scale> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* x = frame.row_of(op.input, row);
    fill_row(frame, op, row, [&](int i) { return load(x + i) * float(op.scalar); });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
