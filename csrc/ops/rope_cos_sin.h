// ROPE_COS_SIN gives the cosines and sines of each row's position. Its weight holds the frequencies
// twice: with LongRoPE's short factors, then with its long ones.
#pragma once

#include "kernels/scalar_math.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct RopeCosSin : Rowwise<RopeCosSin> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.per_token(op.output), is.vector(op.weight).columns);
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int64_t pairs = frame.weights[op.weight].columns / 2;
    const float* frequencies =
        frame.weights[op.weight].vector() + (frame.rows[row].uses_long_rope ? pairs : 0);
    float* output = frame.row_of(op.output, row);
    for (int i = 0; i < pairs; ++i) {
      // The angle is rounded to float32, as it was when the model was trained.
      const CosSin turn = cos_sin(float(frame.rows[row].position) * frequencies[i]);
      output[i] = float(turn.cos * op.scalar);
      output[pairs + i] = float(turn.sin * op.scalar);
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
