// PAD puts a row among zeros.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Pad : Rowwise<Pad> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &input = is.plain(op.input), &output = is.plain(op.output);
    is.that(input.selected == output.selected, "operands differ in shape");
    is.that(op.size >= 0 && op.size <= output.width - input.width,
            "PAD's input lies outside its output");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const float* input = frame.row_of(op.input, row);
    const int first = int(op.size), end = first + int(frame.buffers[op.input].width);
    fill_each(frame.row_of(op.output, row), int(frame.buffers[op.output].width),
              [&](int i) { return i >= first && i < end ? input[i - first] : 0; });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
