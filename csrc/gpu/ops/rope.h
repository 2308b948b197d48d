// ROPE rotates each head of a row.
#pragma once

#include "gpu/kv_slabs.h"

namespace forerun::gpu::ops {

struct Rope {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const int size = int(op.size);
    fill_each(frame.row_of(op.output, row), int(frame.buffers[op.output].width), [&](int i) {
      return Head(frame, op.input, op.angles, row, i / size, size)[i % size];
    });
  }
};

}  // namespace forerun::gpu::ops
