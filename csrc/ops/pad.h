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
    float* output = frame.row_of(op.output, row);
    std::memset(output, 0, frame.buffers[op.output].width * sizeof(float));
    std::memmove(output + op.size, frame.row_of(op.input, row),
                 frame.buffers[op.input].width * sizeof(float));
  }
};

}  // namespace forerun::FORERUN_ISA::ops
