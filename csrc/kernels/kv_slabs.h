// Defines how a slab of a KV cache stores its keys and values, and writes and reads them.
//
// A slab has keys [feature][position] and then values [position][feature]. In int8, each of the two
// is followed by float32 scales [block of features][position]. A latent cache has only the keys.
#pragma once

#include "kernels/packing.h"

namespace forerun::FORERUN_ISA {

// Copies one head of `buffer`, rotates it if the instruction has angles, and pads it with zeros.
inline void read_head(const Frame& frame, const KvCache& cache, int64_t buffer, int64_t angles,
                      int row, int head, float* target) {
  const int head_dim = int(cache.head_dim);
  const float* source = frame.row_of(buffer, row) + head * head_dim;
  if (angles == kAbsent) {
    std::memcpy(target, source, head_dim * sizeof(float));
  } else {
    const int half = int(frame.buffers[angles].width / 2);
    rotate_head(source, head_dim, frame.row_of(angles, row), half, target);
  }
  for (int i = head_dim; i < round_up(head_dim, kBlockValues); ++i) target[i] = 0;
}

// In both kinds of slab, `part` is its keys or its values, and `dim` the padded size of a head.
// keys() reads a feature that is `step` further on, in the same block.
struct Float16Slab {
  using Item = uint16_t;

  static void round(const float* features, int dim, Item* items, Item* /*part*/, int /*slot*/) {
    for (int i = 0; i < dim; i += kLanes) store_f16(items + i, within_float16(load(features + i)));
  }
  static FORERUN_INLINE F32 keys(const Item* part, int64_t /*dim*/, int64_t feature, int step,
                                 int slot) {
    return load_f16(part + (feature + step) * kSlabPositions + slot);
  }
  static FORERUN_INLINE F32 values(const Item* part, int64_t dim, int64_t feature, int64_t slot) {
    return load_f16(part + slot * dim + feature);
  }
};

struct Int8Slab {
  using Item = int8_t;

  static int64_t scale_offset(int64_t dim, uint64_t feature, int64_t slot) {
    return dim * kSlabPositions + (feature / kBlockValues * kSlabPositions + slot) * sizeof(float);
  }
  static void round(const float* features, int dim, Item* items, Item* part, int slot) {
    for (int first = 0; first < dim; first += kBlockValues) {
      F32 values[kBlockVectors];
      for (int i = 0; i < kBlockVectors; ++i) {
        values[i] = within_float16(load(features + first + i * kLanes));
      }
      Int8Block block;
      encode(values, largest_magnitude(values, kBlockVectors), 0, block);
      std::memcpy(items + first, block.codes, kBlockValues);
      std::memcpy(part + scale_offset(dim, first, slot), &block.scale, sizeof(float));
    }
  }
  static FORERUN_INLINE F32 keys(const Item* part, int64_t dim, int64_t feature, int step,
                                 int slot) {
    return to_float(load_i8(part + (feature + step) * kSlabPositions + slot)) *
           load(part + scale_offset(dim, feature, slot));
  }
  static FORERUN_INLINE F32 values(const Item* part, int64_t dim, int64_t feature, int64_t slot) {
    return to_float(load_i8(part + slot * dim + feature)) *
           load<float>(part + scale_offset(dim, feature, slot));
  }
};

inline void prefetch_head(const Frame& frame, const KvCache& cache, int64_t buffer, int row,
                          int head) {
  prefetch_bytes(frame.row_of(buffer, row) + head * cache.head_dim, cache.head_dim * sizeof(float));
}

inline uint8_t* slab_of(const KvCache& cache, const Row& row, int head) {
  return cache.slab(row.slabs[cache.group][row.position / kSlabPositions], head);
}

template <class Slab>
void store_kv(const Frame& frame, const Instruction& op, int row, int head) {
  using Item = typename Slab::Item;
  const KvCache& cache = frame.caches[op.cache];
  const int slot = frame.rows[row].position % kSlabPositions;
  const int dim = int(cache.padded_dim());
  uint8_t* slab = slab_of(cache, frame.rows[row], head);
  Item* keys = reinterpret_cast<Item*>(slab);
  Item* values = reinterpret_cast<Item*>(slab + cache.part_bytes());
  float features[kMaxCachedDim];
  Item items[kMaxCachedDim];
  read_head(frame, cache, op.input, op.angles, row, head, features);
  Slab::round(features, dim, items, keys, slot);
  for (int i = 0; i < dim; ++i) keys[i * kSlabPositions + slot] = items[i];
  if (cache.latent_dim) return;
  read_head(frame, cache, op.second, kAbsent, row, head, features);
  Slab::round(features, dim, items, values, slot);
  std::memcpy(values + slot * dim, items, dim * sizeof(Item));
}

}  // namespace forerun::FORERUN_ISA
