// ROPE_COS_SIN gives the cosines and sines of each row's position. Its weight holds the frequencies
// twice: with LongRoPE's short factors, then with its long ones. With an input, that has the
// row's positions on several axes, and the table says which of them each pair turns by.
#pragma once

#include "kernels/scalar_math.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct RopeCosSin : Rowwise<RopeCosSin> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.per_token(op.output), is.vector(op.weight).columns);
    if (op.input == kAbsent) return;
    is.per_token(op.input);
    is.has_width(is.per_token(op.output), 2 * is.vector(op.table).columns);
  }

  static float position_of(const Frame& frame, const Instruction& op, int row, int pair) {
    if (op.input == kAbsent) return float(frame.rows[row].position);
    const float axis = frame.weights[op.table].vector()[pair];
    const float given =
        frame.row_of(op.input, row)[nearest_index(axis, frame.buffers[op.input].width)];
    return float(nearest_index(given, 1 << 24));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int64_t pairs = frame.weights[op.weight].columns / 2;
    const float* frequencies =
        frame.weights[op.weight].vector() + (frame.rows[row].uses_long_rope ? pairs : 0);
    float* output = frame.row_of(op.output, row);
    each_index(int(pairs), [&](int i) {
      // The angle is rounded to float32, as it was when the model was trained.
      const CosSin turn = cos_sin(position_of(frame, op, row, i) * frequencies[i]);
      output[i] = float(turn.cos * op.scalar);
      output[pairs + i] = float(turn.sin * op.scalar);
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
