// Defines what the ops build on. An op is a struct, named after its opcode, with two functions:
//
//   validate(is, op)                 throws unless `op` can only touch its own memory
//   run(frame, op, task, row_end)    computes the task's rows, up to `row_end`
//
// A GPU compiles the same header, unless gpu/ops has one of that name. There all threads of a block
// call run_row, and share the work through the loops of kernels/target.h.
#pragma once

#include "kernels/api.h"
#include "kernels/lane_math.h"

namespace forerun::FORERUN_ISA::ops {

// Rowwise is the base of an op that gives `run_row(frame, op, row)` in place of `run`.
template <class Op>
struct Rowwise {
  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    for (int row = int(task.row_begin); row < row_end; ++row) Op::run_row(frame, op, row);
  }
};

// Returns the index below `count` that is nearest to a value, which may be anything.
inline int64_t nearest_index(float value, int64_t count) {
  return value > 0 ? int64_t(lesser(value, float(count - 1))) : 0;
}

// Stores value(i) at each vector of a row of the output. Rows are padded to whole vectors.
template <class Value>
FORERUN_INLINE void fill_row(const Frame& frame, const Instruction& op, int row, Value value) {
  fill_vectors(frame.row_of(op.output, row), int(frame.buffers[op.output].width), value);
}

}  // namespace forerun::FORERUN_ISA::ops
