// ALL_REDUCE adds up the rows of all ranks.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct AllReduce {
  static void validate(const Operands& is, const Instruction& op) {
    is.same_shape(is.plain(op.input), is.plain(op.output));
  }

  // The runtime runs a collective itself, since it holds the ranks.
  static void run(const Frame&, const Instruction&, const Task&, int) {}
};

}  // namespace forerun::FORERUN_ISA::ops
