// ALL_REDUCE adds up all ranks' rows, in rank order. They were gathered before its launch.
#pragma once

#include "gpu/command.h"

namespace forerun::gpu::ops {

struct AllReduce {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const Launch& launch = context().launch;
    const int64_t stride = frame.buffers[op.input].stride / sizeof(float);
    const float* first = at_address<const float>(launch.gathered) + row * stride;
    const int64_t distance = frame.rows_in(op.input) * stride;
    fill_each(frame.row_of(op.output, row), int(frame.buffers[op.input].width), [&](int i) {
      float sum = first[i];
      FORERUN_NO_UNROLL
      for (int rank = 1; rank < launch.ranks; ++rank) sum += first[rank * distance + i];
      return sum;
    });
  }
};

}  // namespace forerun::gpu::ops
