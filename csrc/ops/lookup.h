// LOOKUP copies the row of a table that a value of its input names, or the nearest that there is.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Lookup : Rowwise<Lookup> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.plain(op.output), is.matrix(op.weight).columns);
    is.that(is.plain(op.input).selected == is.plain(op.output).selected,
            "operands differ in shape");
    is.that(op.size >= 0 && op.size < is.plain(op.input).width && op.first >= 0 &&
                op.first < is.matrix(op.weight).channels,
            "a lookup's column or first row is out of range");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& table = frame.weights[op.weight];
    const int64_t index =
        nearest_index(frame.row_of(op.input, row)[op.size], table.channels - op.first);
    table.format->decode(table, int(op.first + index), frame.row_of(op.output, row));
  }
};

}  // namespace forerun::FORERUN_ISA::ops
