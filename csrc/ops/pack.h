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
    const bool has_units = frame.buffers[op.output].encoding == Encoding::kPackedUnits;
    (has_units ? pack_row<kUnitBlocks> : pack_row<1>)(frame, op, row);
  }
};

}  // namespace forerun::FORERUN_ISA::ops
