// ARGMAX finds the first token with the largest logit, or -1 if that is infinite or there is a NaN.
#pragma once

#include "gpu/command.h"

namespace forerun::gpu::ops {

struct Argmax {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    struct Best {
      float logit;
      int token;

      FORERUN_INLINE void take(Best other) {
        if (other.logit > logit || (other.logit == logit && other.token < token)) *this = other;
      }
    };
    using Four = Array<float, 4>;
    const float* logits = frame.row_of(op.input, row);
    const int size = int(frame.buffers[op.input].width);
    Best best = {-kInfinity, -1};
    const auto read = [&](int quad) { return load<Four>(logits + 4 * quad); };
    in_batches<8>(thread_index(), int(divide_up(size, 4)), kThreads, read,
                  [&](int quad, const Four& four) {
                    unrolled<4>([&](int i) {
                      const float logit = four[i] == four[i] ? four[i] : kInfinity;
                      if (4 * quad + i < size && logit > best.logit) best = {logit, 4 * quad + i};
                    });
                  });
    for (int half = kWarpLanes / 2; half > 0; half /= 2) {
      best.take({exchange(best.logit, half), exchange(best.token, half)});
    }
    Best* of_warps = reinterpret_cast<Best*>(work_area());
    if (lane_index() == 0) of_warps[warp_index()] = best;
    sync_block();
    if (thread_index() > 0) return;
    for (int warp = 1; warp < kWarps; ++warp) best.take(of_warps[warp]);
    frame.argmax_ids[row] = best.logit == kInfinity ? -1 : best.token;
  }
};

}  // namespace forerun::gpu::ops
