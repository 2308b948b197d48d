// GATHER puts the columns of each row in another order.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Gather : Rowwise<Gather> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.has_width(is.plain(op.output), is.vector(op.weight).columns);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& order = frame.weights[op.weight];
    const float* input = frame.row_of(op.input, row);
    fill_each(frame.row_of(op.output, row), int(order.columns), [&](int i) {
      const float column = order.vector()[i];
      return column >= 0 && column < float(order.columns) ? input[int(column)] : 0;
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
