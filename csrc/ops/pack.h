// PACK norms a row if it has a weight, and puts it in the form that LINEAR reads.
#pragma once

#include "kernels/packing.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Pack : Rowwise<Pack> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.buffer(op.output));
    if (op.weight != kAbsent) is.has_width(is.plain(op.input), is.vector(op.weight).columns);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    if (frame.buffers[op.output].encoding >= Encoding::kPackedInt8) {
      pack_row<Int8Block>(frame, op, row);
    } else {
      pack_row<FloatBlock>(frame, op, row);
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
