// COMBINE adds up the results of a row's experts, by rising id, each times its weight.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Combine : Rowwise<Combine> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &routes = is.plain(op.routes), &output = is.plain(op.output);
    is.has_width(is.plain(op.input), routes.width / 2 * round_up(output.width, kPanelChannels));
    is.that(routes.selected == output.selected && is.plain(op.input).selected == output.selected,
            "operands differ in shape");
    if (op.second != kAbsent) is.same_shape(is.plain(op.second), output);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int64_t choices = frame.buffers[op.routes].width / 2;
    const int64_t stride = frame.buffers[op.input].width / choices;
    const float* parts = frame.row_of(op.input, row);
    const float* weights = frame.row_of(op.routes, row) + choices;
    const float* residual = op.second == kAbsent ? nullptr : frame.row_of(op.second, row);
    const float factor = float(op.scalar);
    fill_row(frame, op, row, [&](int i) {
      F32 sum = {};
      for (int64_t choice = 0; choice < choices; ++choice) {
        sum = fma(load(parts + choice * stride + i), splat(weights[choice]), sum);
      }
      return residual ? sum * factor + load(residual + i) : sum * factor;
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
