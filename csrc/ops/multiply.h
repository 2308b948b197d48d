// MULTIPLY multiplies two buffers, value by value.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Multiply : Rowwise<Multiply> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.same_shape(is.plain(op.second), is.plain(op.output));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* x = frame.row_of(op.input, row);
    const float* y = frame.row_of(op.second, row);
    fill_row(frame, op, row, [&](int i) { return load(x + i) * load(y + i); });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
