// SELECT keeps the rows that the step wants results for.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Select : Rowwise<Select> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.per_token(op.input), is.plain(op.output).width);
    is.that(is.plain(op.output).selected, "SELECT writes selected rows");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* x = frame.row_of(op.input, frame.selected[row]);
    fill_row(frame, op, row, [&](int i) { return load(x + i); });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
