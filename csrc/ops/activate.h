// ACTIVATE applies an activation function to each value.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Activate : Rowwise<Activate> {
  static void validate(const Operands& is, const Instruction& op) {
    is.activation(op.activation);
    is.same_shape(is.plain(op.input), is.plain(op.output));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* x = frame.row_of(op.input, row);
    fill_row(frame, op, row, [&](int i) { return activate(op.activation, load(x + i)); });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
