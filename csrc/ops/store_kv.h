// STORE_KV writes each row's keys and values to its place in a cache.
#pragma once

#include "kernels/kv_slabs.h"
#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct StoreKv {
  static void validate(const Operands& is, const Instruction& op) {
    const KvCache& cache = is.cache(op.cache);
    if (op.angles != kAbsent) is.angles(op, cache.head_dim);
    is.has_width(is.per_token(op.input), cache.heads * cache.head_dim);
    is.has_width(is.per_token(op.second), cache.heads * cache.value_dim());
    is.that(op.output == kAbsent, "STORE_KV has no output");
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    const auto store = frame.caches[op.cache].is_int8 ? store_kv<Int8Slab> : store_kv<Float16Slab>;
    const int first = int(task.row_begin), rows = row_end - first;
    if (rows <= 0) return;
    const int count = int(task.column_end - task.column_begin) * rows;
    for (int i = -kAhead; i < count; ++i) {
      if (const int next = i + kAhead; next < count) {
        prefetch(frame, op, first + next % rows, int(task.column_begin) + next / rows,
                 next % rows == 0);
      }
      if (i >= 0) store(frame, op, first + i % rows, int(task.column_begin) + i / rows);
    }
  }

 private:
  static constexpr int kAhead = 2;

  static void prefetch(const Frame& frame, const Instruction& op, int row, int head,
                       bool is_first) {
    const KvCache& cache = frame.caches[op.cache];
    for (int64_t buffer : {op.input, op.second}) prefetch_head(frame, cache, buffer, row, head);
    uint8_t* slab = slab_of(cache, frame.rows[row], head);
    if (is_first || slab != slab_of(cache, frame.rows[row - 1], head)) {
      prefetch_bytes<true>(slab, cache.part_bytes());
    }
    if (cache.latent_dim) return;
    const int64_t bytes = cache.padded_dim() * (cache.is_int8 ? 1 : 2);
    prefetch_bytes<true>(
        slab + cache.part_bytes() + frame.rows[row].position % kSlabPositions * bytes, bytes);
  }
};

}  // namespace forerun::FORERUN_ISA::ops
