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
    for (int64_t shrunk : {op.shrunk, op.shrunk_gate}) {
      if (shrunk == kAbsent) continue;
      is.has_width(is.plain(shrunk), kMaxLoraRank);
      is.that(is.plain(shrunk).selected == is.buffer(op.output).selected,
              "operands differ in shape");
    }
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    Product product(frame, op, 0, int(task.column_begin), int(task.column_end));
    if (op.bias != kAbsent) {
      product.set_bias(frame.weights[op.bias].vector(), int(frame.weights[op.bias].columns));
    }
    for (int row = int(task.row_begin); row < row_end; ++row) {
      const auto expansion = [&](int64_t weight, int64_t shrunk) -> Expansion {
        if (weight == kAbsent || shrunk == kAbsent) return {};
        return {frame.factors_of(shrunk, row, weight), frame.row_of(shrunk, row)};
      };
      product.add_row(frame.row_of(op.input, row), frame.row_of(op.output, row),
                      op.second == kAbsent ? nullptr : frame.row_of(op.second, row),
                      expansion(op.weight, op.shrunk), expansion(op.gate, op.shrunk_gate));
    }
    product.flush();
  }
};

}  // namespace forerun::FORERUN_ISA::ops
