// CLAMPED_SWIGLU is gpt-oss's gate, whose two inputs are kept within a limit.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct ClampedSwiglu : Rowwise<ClampedSwiglu> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    is.same_shape(is.plain(op.second), is.plain(op.output));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* gates = frame.row_of(op.input, row);
    const float* ups = frame.row_of(op.second, row);
    const F32 limit = splat(float(op.scalar));
    fill_row(frame, op, row, [&](int i) {
      F32 gate = load(gates + i), up = load(ups + i);
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : up < -limit ? -limit : up;
      return gate / (1.0f + exp(gate * -1.702f)) * (up + 1.0f);
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
