// LINEAR multiplies packed rows with a matrix. kernels/product.h has the arithmetic.
#pragma once

#include "kernels/product.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Linear {
  static void validate(const Operands& is, const Instruction& op) {
    validate_product(is, op);
    is.has_width(is.buffer(op.input), is.matrix(op.weight).columns);
    is.has_width(is.buffer(op.output), is.matrix(op.weight).channels);
    if (op.bias != kAbsent) is.has_width(is.buffer(op.output), is.vector(op.bias).columns);
    if (op.second != kAbsent) is.same_shape(is.plain(op.second), is.buffer(op.output));
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    Product product(frame, op, 0, int(task.column_begin), int(task.column_end));
    if (op.bias != kAbsent) {
      product.set_bias(frame.weights[op.bias].vector(), int(frame.weights[op.bias].columns));
    }
    for (int row = int(task.row_begin); row < row_end; ++row) {
      product.add_row(frame.row_of(op.input, row), frame.row_of(op.output, row),
                      op.second == kAbsent ? nullptr : frame.row_of(op.second, row));
    }
    product.flush();
  }
};

}  // namespace forerun::FORERUN_ISA::ops
