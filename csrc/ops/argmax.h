// ARGMAX finds the likeliest token of each selected row.
#pragma once

#include "kernels/logits.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Argmax : Rowwise<Argmax> {
  static void validate(const Operands& is, const Instruction& op) {
    is.that(is.plain(op.input).selected && op.output == kAbsent,
            "ARGMAX reads selected rows and has no output");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    frame.argmax_ids[row] =
        argmax({frame.row_of(op.input, row), int(frame.buffers[op.input].width)});
  }
};

}  // namespace forerun::FORERUN_ISA::ops
