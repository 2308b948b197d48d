// SHRINK is the first of an adapter's two products. LINEAR does the second.
#pragma once

#include "kernels/lora.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Shrink : Rowwise<Shrink> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.buffer(op.input), is.matrix(op.weight).columns);
    is.has_width(is.plain(op.output), kMaxLoraRank);
    is.that(is.buffer(op.input).selected == is.buffer(op.output).selected,
            "operands differ in shape");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    if (const LoraFactors* factors = frame.factors_of(op.output, row, op.weight)) {
      shrink(*factors, frame.buffers[op.input], frame.row_of(op.input, row),
             frame.row_of(op.output, row));
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
