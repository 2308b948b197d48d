// ROPE_COS_SIN gives the cosines and sines of each row's position. Its weight holds the frequencies
// twice: with LongRoPE's short factors, then with its long ones. With an input, that has the
// row's positions on several axes, and the table says which of them each pair turns by.
// With a `size`, the amplitude grows by bias[0] * ln(1 + position / size), in whole quotients.
#pragma once

#include "kernels/scalar_math.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct RopeCosSin : Rowwise<RopeCosSin> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.per_token(op.output), is.vector(op.weight).columns);
    is.that(op.size >= 0 && op.size == int(op.size), "the amplitude's period is out of range");
    if (op.size) is.vector(op.bias);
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

  static double amplitude_of(const Frame& frame, const Instruction& op, int row) {
    if (!op.size) return op.scalar;
    const double periods = frame.rows[row].position / int(op.size);
    return op.scalar * (1 + frame.weights[op.bias].vector()[0] * natural_log(1 + periods));
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int64_t pairs = frame.weights[op.weight].columns / 2;
    const float* frequencies =
        frame.weights[op.weight].vector() + (frame.rows[row].uses_long_rope ? pairs : 0);
    float* output = frame.row_of(op.output, row);
    const double amplitude = amplitude_of(frame, op, row);
    each_index(int(pairs), [&](int i) {
      // The angle is rounded to float32, as it was when the model was trained.
      const CosSin turn = cos_sin(position_of(frame, op, row, i) * frequencies[i]);
      output[i] = float(turn.cos * amplitude);
      output[pairs + i] = float(turn.sin * amplitude);
    });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
