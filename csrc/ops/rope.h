// ROPE rotates each head of a row.
#pragma once

#include "kernels/vector_math.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Rope : Rowwise<Rope> {
  static void validate(const Operands& is, const Instruction& op) {
    is.angles(op, op.size);
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.that(is.plain(op.input).width % op.size == 0, "not whole heads");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int head_dim = int(op.size), half = int(frame.buffers[op.angles].width / 2);
    for (int head = 0; head < frame.buffers[op.output].width; head += head_dim) {
      rotate_head(frame.row_of(op.input, row) + head, head_dim, frame.row_of(op.angles, row), half,
                  frame.row_of(op.output, row) + head);
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
