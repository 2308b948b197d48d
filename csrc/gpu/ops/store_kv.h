// STORE_KV writes a row's keys and values to its place in a cache. A warp takes 32 features.
#pragma once

#include "gpu/kv_slabs.h"

namespace forerun::gpu::ops {

struct StoreKv {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const KvCache& cache = frame.caches[op.cache];
    const int head_dim = int(cache.head_dim), dim = int(cache.padded_dim());
    const int blocks = int(divide_up(dim, kBlockValues)), position = frame.rows[row].position;
    const int64_t slab = frame.rows[row].slabs[cache.group][position / kSlabPositions];
    const int slot = position % kSlabPositions;
    const auto feature_of = [&](int item) { return item % blocks * kBlockValues + lane_index(); };
    const auto read = [&](int item) {
      const int head = item / blocks, feature = feature_of(item);
      return Array<float, 2>{
          {Head(frame, op.input, op.angles, row, head, head_dim)[feature],
           Head(frame, op.second, kAbsent, row, head, int(cache.value_dim()))[feature]}};
    };
    const auto write = [&](int item, const Array<float, 2>& both) {
      uint8_t *keys = cache.slab(slab, item / blocks), *values = keys + cache.part_bytes();
      const int feature = feature_of(item);
      with_slab(cache, [&](auto kind) {
        kind.write(keys, dim, feature, slot, feature * kSlabPositions + slot,
                   within_float16(both[0]));
        if (cache.latent_dim) return;
        kind.write(values, dim, feature, slot, slot * dim + feature, within_float16(both[1]));
      });
    };
    in_batches<4>(warp_index(), int(cache.heads) * blocks, kWarps, read, write);
  }
};

}  // namespace forerun::gpu::ops
