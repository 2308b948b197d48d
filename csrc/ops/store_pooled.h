// STORE_POOLED writes a row to a pooled cache, as the key of the block that it ends, if any.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct StorePooled : Rowwise<StorePooled> {
  static void validate(const Operands& is, const Instruction& op) {
    is.has_width(is.per_token(op.input), is.cache(op.cache, true).head_dim);
    is.that(op.output == kAbsent, "STORE_POOLED has no output");
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    const KvCache& cache = frame.caches[op.cache];
    const Row& place = frame.rows[row];
    if ((place.position + 1) % int(cache.pooling)) return;
    const float* key = frame.row_of(op.input, row);
    fill_each(cache.pooled_key(place.slabs[cache.group], place.position / int(cache.pooling)),
              int(cache.head_dim), [&](int i) { return key[i]; });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
