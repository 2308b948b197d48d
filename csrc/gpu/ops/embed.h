// EMBED copies each token's row out of a table.
#pragma once

#include "gpu/formats.h"

namespace forerun::gpu::ops {

struct Embed {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    // No host has seen a token that the step before has just picked, and that may have failed.
    const Weight& table = frame.weights[op.weight];
    const int token = lesser(greater(frame.rows[row].token, 0), int(table.channels) - 1);
    decode_channel(table, token, frame.row_of(op.output, row));
  }
};

}  // namespace forerun::gpu::ops
