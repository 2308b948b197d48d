// EMBED copies each token's row out of a table.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Embed : Rowwise<Embed> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.per_token(op.output), is.matrix(op.weight).columns);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& table = frame.weights[op.weight];
    table.format->decode(table, frame.rows[row].token, frame.row_of(op.output, row));
  }
};

}  // namespace forerun::FORERUN_ISA::ops
