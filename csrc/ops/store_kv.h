// STORE_KV writes each row's keys and values to its place in a cache.
#pragma once

#include "kernels/kv_slabs.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct StoreKv {
  static void validate(const Operands& is, const Instruction& op) {
    const KvCache& cache = is.cache(op.cache);
    if (op.angles != kAbsent) is.angles(op.angles, cache.head_dim);
    is.has_width(is.per_token(op.input), cache.heads * cache.head_dim);
    is.has_width(is.per_token(op.second), cache.heads * cache.head_dim);
    is.that(op.output == kAbsent, "STORE_KV has no output");
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    const auto store = frame.caches[op.cache].is_int8 ? store_kv<Int8Slab> : store_kv<Float16Slab>;
    for (int head = int(task.column_begin); head < task.column_end; ++head) {
      for (int row = int(task.row_begin); row < row_end; ++row) store(frame, op, row, head);
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
