// MIX_STREAMS makes one row of several residual streams, each value under a gate of its own.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct MixStreams : Rowwise<MixStreams> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &streams = is.plain(op.input), &output = is.plain(op.output);
    is.same_shape(streams, is.plain(op.second));
    is.that(output.width % kLogicalLanes == 0 && streams.width % output.width == 0 &&
                streams.selected == output.selected,
            "the streams are not whole vectors");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int size = int(frame.buffers[op.output].width), all = int(frame.buffers[op.input].width);
    const float *streams = frame.row_of(op.input, row), *gates = frame.row_of(op.second, row);
    const float share = 1.0f / float(all / size);
    fill_row(frame, op, row, [&](int i) {
      F32 sum = {};
      for (; i < all; i += size)
        sum = fma(load(streams + i), activate(Activation::kSigmoid, load(gates + i)), sum);
      return sum * share;
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
