// NORM is RMSNorm, over each run of columns that is as long as its weight, or else of `size`.
#pragma once

#include "kernels/vector_math.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Norm : Rowwise<Norm> {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
    const int64_t size = is.vector(op.weight).columns;
    is.that(op.bias == kAbsent || is.vector(op.bias).columns == size,
            "a norm's bias and weight differ in size");
    is.that(is.plain(op.input).width % size == 0, "a norm's groups do not fill its input");
    is.that(op.size == 0 || (op.size > 0 && size % op.size == 0 &&
                             size == is.plain(op.input).width && op.bias == kAbsent),
            "a norm's groups do not fill its weight");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const Weight& weight = frame.weights[op.weight];
    const int size = int(op.size ? op.size : weight.columns);
    for (int group = 0; group < frame.buffers[op.output].width; group += size) {
      const float* input = frame.row_of(op.input, row) + group;
      const float* gains = weight.vector() + (op.size ? group : 0);
      const float normaliser = inverse_rms(input, size, float(op.scalar));
      for (int i = 0; i < size; i += kLanes) {
        F32 normed = load_within(input, i, size, 0) * normaliser * load_within(gains, i, size, 0);
        if (op.bias != kAbsent) normed += load_within(frame.weights[op.bias].vector(), i, size, 0);
        store_within(frame.row_of(op.output, row) + group, i, size, normed);
      }
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
