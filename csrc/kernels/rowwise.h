// The small ops, which each make one row from one row.
#pragma once

#include "kernels/api.h"
#include "kernels/scalar_math.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA {

inline void embed_row(const Frame& frame, const Instruction& op, int row) {
  const Weight& table = frame.weights[op.weight];
  const int token = frame.rows[row].token;
  table.format->decode(table.panel_of(token), token % kPanelChannels, table.blocks(),
                       frame.row_of(op.output, row));
}

// The weight holds the frequencies twice: with LongRoPE's short factors, then with its long ones.
inline void angles_row(const Frame& frame, const Instruction& op, int row) {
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

inline void norm_row(const Frame& frame, const Instruction& op, int row) {
  const Weight& gains = frame.weights[op.weight];
  const int size = int(gains.columns);
  for (int group = 0; group < frame.buffers[op.output].width; group += size) {
    const float* input = frame.row_of(op.input, row) + group;
    const float normaliser = inverse_rms(input, size, float(op.scalar));
    for (int i = 0; i < size; i += kLanes) {
      F32 normed =
          load_within(input, i, size, 0) * normaliser * load_within(gains.vector(), i, size, 0);
      if (op.bias != kAbsent) normed += load_within(frame.weights[op.bias].vector(), i, size, 0);
      store_within(frame.row_of(op.output, row) + group, i, size, normed);
    }
  }
}

inline void rope_row(const Frame& frame, const Instruction& op, int row) {
  const int head_dim = int(frame.cache.head_dim), half = int(frame.buffers[op.angles].width / 2);
  for (int head = 0; head < frame.buffers[op.output].width; head += head_dim) {
    rotate_head(frame.row_of(op.input, row) + head, head_dim, frame.row_of(op.angles, row), half,
                frame.row_of(op.output, row) + head);
  }
}

inline void elementwise_row(const Frame& frame, const Instruction& op, int row) {
  for (int i = 0; i < frame.buffers[op.output].width; i += kLanes) {
    F32 value = load(frame.row_of(op.input, row) + i);
    if (op.opcode == Opcode::kActivate) value = activate(op.activation, value);
    if (op.opcode == Opcode::kScale) value *= float(op.scalar);
    if (op.opcode == Opcode::kAdd) value += load(frame.row_of(op.second, row) + i);
    if (op.opcode == Opcode::kMultiply) value *= load(frame.row_of(op.second, row) + i);
    store(frame.row_of(op.output, row) + i, value);
  }
}

inline void pad_row(const Frame& frame, const Instruction& op, int row) {
  float* output = frame.row_of(op.output, row);
  std::memset(output, 0, frame.buffers[op.output].width * sizeof(float));
  std::memmove(output + op.window, frame.row_of(op.input, row),
               frame.buffers[op.input].width * sizeof(float));
}

inline void select_row(const Frame& frame, const Instruction& op, int row) {
  std::memmove(frame.row_of(op.output, row), frame.row_of(op.input, frame.selected[row]),
               frame.buffers[op.output].width * sizeof(float));
}

}  // namespace forerun::FORERUN_ISA
