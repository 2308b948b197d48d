// AGREEMENT says how well each stream of one row agrees with that of another: the root of their
// scaled dot product, with its sign. The root is of at least `epsilon`.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Agreement : Rowwise<Agreement> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &streams = is.plain(op.input), &output = is.plain(op.output);
    is.same_shape(streams, is.plain(op.second));
    is.that(streams.width % output.width == 0 && streams.selected == output.selected,
            "the rows are not whole streams");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int streams = int(frame.buffers[op.output].width);
    const int size = int(frame.buffers[op.input].width) / streams;
    const float *x = frame.row_of(op.input, row), *y = frame.row_of(op.second, row);
    float* output = frame.row_of(op.output, row);
    each_index(streams, [&](int stream) {
      float dot = 0;
      for (int i = stream * size; i < (stream + 1) * size; ++i) dot += x[i] * y[i];
      dot *= float(op.scalar);
      const float root = square_root(greater(dot < 0 ? -dot : dot, float(op.epsilon)));
      output[stream] = dot < 0 ? -root : dot > 0 ? root : dot;
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
