// LOOKUP copies the row of a table that a value of its input names, or the nearest that there is.
#pragma once

#include "gpu/formats.h"
#include "ops/op.h"

namespace forerun::gpu::ops {

struct Lookup {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& table = frame.weights[op.weight];
    const int64_t index =
        nearest_index(frame.row_of(op.input, row)[op.size], table.channels - op.first);
    decode_channel(table, int(op.first + index), frame.row_of(op.output, row));
  }
};

}  // namespace forerun::gpu::ops
