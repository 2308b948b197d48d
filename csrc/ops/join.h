// JOIN puts together each of `size` heads, from its part of input and then its part of second.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Join : Rowwise<Join> {
  static void validate(const Operands& is, const Instruction& op) {
    const Buffer &first = is.plain(op.input), &second = is.plain(op.second);
    is.has_width(is.plain(op.output), first.width + second.width);
    is.that(op.size >= 1 && first.width % op.size == 0 && second.width % op.size == 0 &&
                first.selected == second.selected && first.selected == is.plain(op.output).selected,
            "the parts are not whole heads");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const int heads = int(op.size), length = int(frame.buffers[op.output].width) / heads;
    float* target = frame.row_of(op.output, row);
    const auto copy = [&](int64_t buffer) {
      const float* source = frame.row_of(buffer, row);
      const int size = int(frame.buffers[buffer].width) / heads;
      for (int head = 0; head < heads; ++head) {
        fill_each(target + head * length, size, [&](int i) { return source[head * size + i]; });
      }
      target += size;
    };
    copy(op.input);
    copy(op.second);
  }
};

}  // namespace forerun::FORERUN_ISA::ops
