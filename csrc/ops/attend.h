// ATTEND is attention over a cache. It is causal, unless `size` is set: then a row of a block sees
// all of that. Any `depth` is a window on both sides, which counts the row itself on each.
// With a `table`, tanh(score * table[0]) takes each score's place before the scale, which caps it.
// With `routes` it is sparse, as kernels/chosen_blocks.h says.
// kernels/attention.h has the arithmetic.
#pragma once

#include "kernels/attention.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Attend {
  static void validate(const Operands& is, const Instruction& op) {
    const KvCache& cache = is.cache(op.cache);
    if (op.angles != kAbsent) is.angles(op, cache.head_dim);
    is.has_width(is.plain(op.output),
                 is.plain(op.input).width / cache.head_dim * cache.value_dim());
    is.that(is.plain(op.input).selected == is.plain(op.output).selected,
            "operands differ in shape");
    is.that(is.plain(op.input).width % (cache.heads * cache.head_dim) == 0,
            "not whole groups of heads");
    is.that(op.depth == 0 || (op.depth > 0 && op.depth <= INT32_MAX && cache.window == 0),
            "a window on both sides is out of range, or its cache has a window too");
    if (op.routes != kAbsent) {
      is.that(op.first > 1 && kSlabPositions % op.first == 0 && !op.size && !op.depth &&
                  !cache.window && !cache.latent_dim &&
                  is.plain(op.routes).selected == is.plain(op.input).selected,
              "chosen blocks do not fit their attention");
    }
    if (op.table != kAbsent) is.vector(op.table);
    if (op.weight != kAbsent) {
      is.has_width(is.plain(op.input), is.vector(op.weight).columns * cache.head_dim);
    }
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    for (int head = int(task.column_begin); head < task.column_end; ++head) {
      if (frame.caches[op.cache].is_int8) {
        Attention<Int8Slab>(frame, op, task, head).run(row_end);
      } else {
        Attention<Float16Slab>(frame, op, task, head).run(row_end);
      }
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
