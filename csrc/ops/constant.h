// CONSTANT gives every row the same values.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Constant : Rowwise<Constant> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.plain(op.output), is.vector(op.weight).columns);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& values = frame.weights[op.weight];
    fill_each(frame.row_of(op.output, row), int(values.columns),
              [&](int i) { return values.vector()[i]; });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
