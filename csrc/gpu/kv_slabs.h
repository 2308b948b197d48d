// Writes and reads the slabs of a KV cache, in the layout of kernels/kv_slabs.h.
#pragma once

#include "gpu/packing.h"
#include "gpu_model.h"

namespace forerun::gpu {

// A Head reads one head of a row, rotated if there are angles, and padded with zeros.
struct Head {
  const float *values, *angles;
  int size, half;

  FORERUN_INLINE Head(const Frame& frame, int64_t buffer, int64_t of_angles, int row, int head,
                      int head_dim)
      : values(frame.row_of(buffer, row) + head * head_dim),
        angles(of_angles == kAbsent ? values : frame.row_of(of_angles, row)),
        size(head_dim),
        half(of_angles == kAbsent ? 0 : int(frame.buffers[of_angles].width) / 2) {}

  // It reads without a branch, so that the reads of several features overlap.
  FORERUN_INLINE float operator[](int feature) const {
    const int pair = feature < half ? feature : feature < 2 * half ? feature - half : 0;
    const float own = values[lesser(feature, size - 1)];
    const float other = values[feature < half ? pair + half : pair];
    const float straight = own * angles[pair], crossed = other * angles[half + pair];
    if (feature < 2 * half) return feature < half ? straight - crossed : straight + crossed;
    return feature < size ? own : 0;
  }
};

// Attention reads runs of 16 pairs: of features, at two positions, or of positions, for two
// features.
constexpr int kRun = kSlabPositions;
using Run = float[kRun][2];

// A Slot says where one position lies in a slab's keys or values.
struct Slot {
  const uint8_t* part;
  int index;
};

// In both kinds of slab, `part` is its keys or its values, and `dim` the padded size of a head.
// latent() reads values out of keys, and scattered() those of positions that lie at slot_of(i), two
// at a time. A whole warp stores a block of features, and each lane that has one gives its `place`
// in the part.
struct Float16Slab {
  struct Stored {
    uint32_t pairs[kRun];  // As separate halves they would take twice the registers.

    FORERUN_INLINE void widen(Run& run) const {
      unrolled<2 * kRun>(
          [&](int i) { run[i / 2][i % 2] = from_half(uint16_t(pairs[i / 2] >> i % 2 * 16)); });
    }
  };

  static FORERUN_INLINE Stored read(const uint8_t* part, int first, int stride) {
    Stored stored;
    unrolled<kRun>(
        [&](int i) { stored.pairs[i] = load<uint32_t>(part + 2 * first + 2 * i * stride); });
    return stored;
  }
  static FORERUN_INLINE Stored keys(const uint8_t* part, int /*dim*/, int feature, int slot) {
    return read(part, feature * kSlabPositions + slot, kSlabPositions);
  }
  static FORERUN_INLINE Stored values(const uint8_t* part, int dim, int feature) {
    return read(part, feature, dim);
  }
  static FORERUN_INLINE Stored latent(const uint8_t* part, int /*dim*/, int feature) {
    const auto both = load<Array<uint16_t, 2 * kRun>>(part + 2 * feature * kSlabPositions);
    Stored stored;
    unrolled<kRun>([&](int i) { stored.pairs[i] = both[i] | uint32_t(both[kRun + i]) << 16; });
    return stored;
  }
  template <class SlotOf>
  static FORERUN_INLINE Stored scattered(SlotOf slot_of, int dim, int feature) {
    Stored stored;
    unrolled<kRun / 2>([&](int pair) {
      const Slot slot = slot_of(2 * pair);
      unrolled<2>([&](int i) {
        stored.pairs[2 * pair + i] =
            load<uint32_t>(slot.part + 2 * ((slot.index + i) * dim + feature));
      });
    });
    return stored;
  }
  static FORERUN_INLINE void write(uint8_t* part, int dim, int feature, int /*slot*/, int place,
                                   float value) {
    if (feature < dim) store(part + 2 * place, to_half(value));
  }
};

struct Int8Slab {
  // Keys have a scale for each of a pair, and values one for each pair.
  template <int Scales>
  struct Stored {
    uint16_t pairs[kRun];
    Array<float, Scales> scales;

    FORERUN_INLINE void widen(Run& run) const {
      unrolled<2 * kRun>([&](int i) {
        run[i / 2][i % 2] =
            float(signed_byte(pairs[i / 2], i % 2)) * scales[Scales == 2 ? i % 2 : i / 2];
      });
    }
  };

  static FORERUN_INLINE int scale_offset(int dim, int feature, int slot) {
    return dim * kSlabPositions + (feature / kBlockValues * kSlabPositions + slot) * sizeof(float);
  }
  template <int Scales>
  static FORERUN_INLINE Stored<Scales> read(const uint8_t* part, int first, int stride,
                                            int scales) {
    Stored<Scales> stored;
    unrolled<kRun>([&](int i) { stored.pairs[i] = load<uint16_t>(part + first + i * stride); });
    stored.scales = load<Array<float, Scales>>(part + scales);
    return stored;
  }
  static FORERUN_INLINE Stored<2> keys(const uint8_t* part, int dim, int feature, int slot) {
    return read<2>(part, feature * kSlabPositions + slot, kSlabPositions,
                   scale_offset(dim, feature, slot));
  }
  static FORERUN_INLINE Stored<kRun> values(const uint8_t* part, int dim, int feature) {
    return read<kRun>(part, feature, dim, scale_offset(dim, feature, 0));
  }
  static FORERUN_INLINE Stored<kRun> latent(const uint8_t* part, int dim, int feature) {
    const auto both = load<Array<uint8_t, 2 * kRun>>(part + feature * kSlabPositions);
    Stored<kRun> stored;
    unrolled<kRun>([&](int i) { stored.pairs[i] = uint16_t(both[i] | both[kRun + i] << 8); });
    stored.scales = load<Array<float, kRun>>(part + scale_offset(dim, feature, 0));
    return stored;
  }
  template <class SlotOf>
  static FORERUN_INLINE Stored<kRun> scattered(SlotOf slot_of, int dim, int feature) {
    Stored<kRun> stored;
    unrolled<kRun / 2>([&](int pair) {
      const Slot slot = slot_of(2 * pair);
      const auto scales = load<Array<float, 2>>(slot.part + scale_offset(dim, feature, slot.index));
      unrolled<2>([&](int i) {
        stored.pairs[2 * pair + i] = load<uint16_t>(slot.part + (slot.index + i) * dim + feature);
        stored.scales[2 * pair + i] = scales[i];
      });
    });
    return stored;
  }
  static FORERUN_INLINE void write(uint8_t* part, int dim, int feature, int slot, int place,
                                   float value) {
    const auto rounded = Rounded<1>::of<kWarpLanes>({{value}});
    if (feature < dim) store(part + place, rounded.codes);
    if (lane_index() == 0) store(part + scale_offset(dim, feature, slot), rounded.scale);
  }
};

// Calls body(an object of the cache's kind of slab), among those that the model has.
template <class Body>
FORERUN_INLINE void with_slab(const KvCache& cache, Body body) {
  if constexpr (kHasInt8Cache) {
    if (cache.is_int8) return body(Int8Slab{});
  }
  if constexpr (kHasFloat16Cache) body(Float16Slab{});
}

}  // namespace forerun::gpu
