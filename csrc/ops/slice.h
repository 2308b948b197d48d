// SLICE copies some columns of each row: runs of one length, at even distances.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Slice : Rowwise<Slice> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &input = is.plain(op.input), &output = is.plain(op.output);
    is.that(op.size >= 1 && output.width % op.size == 0 && op.depth >= 0 &&
                op.depth <= input.width && op.first >= 0 &&
                op.first <= input.width - (output.width / op.size - 1) * op.depth - op.size &&
                input.selected == output.selected,
            "a slice lies outside its input");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    copy_runs(frame.row_of(op.output, row), int(frame.buffers[op.output].width),
              frame.row_of(op.input, row) + op.first, int(op.size), int(op.depth));
  }
};

}  // namespace forerun::FORERUN_ISA::ops
