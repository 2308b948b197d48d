// EMBED copies each token's row out of a table.
#pragma once

#include "gpu/formats.h"

namespace forerun::gpu::ops {

struct Embed {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    decode_channel(frame.weights[op.weight], frame.rows[row].token, frame.row_of(op.output, row));
  }
};

}  // namespace forerun::gpu::ops
