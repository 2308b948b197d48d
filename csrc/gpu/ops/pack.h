// PACK norms a row if it has a weight, and puts it in the form that LINEAR reads.
#pragma once

#include "gpu/packing.h"

namespace forerun::gpu::ops {

struct Pack {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight* gains = op.weight == kAbsent ? nullptr : frame.weights + op.weight;
    pack_rows(Rows::of(frame, op.input, row), 1, gains, float(op.scalar), frame.buffers[op.output],
              Rows::of(frame, op.output, row), work_floats());
  }
};

}  // namespace forerun::gpu::ops
