// Computes the two small products of a LoRA adapter. Each sum runs over one row and its adapter's
// own rank, so other rows and their adapters cannot change it.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

FORERUN_INLINE F32 load_factor(const LoraFactors& factors, const uint8_t* matrix, int64_t index) {
  return factors.is_half ? load_f16(matrix + 2 * index) : load(matrix + 4 * index);
}

// Computes scale * A @ a packed row, which is the one that the weight itself is multiplied with.
inline void shrink(const LoraFactors& factors, const Buffer& packed, const float* row,
                   float* shrunk) {
  const int inputs = int(round_up(packed.width, kBlockValues));
  const auto input = [&](uint32_t i) FORERUN_ALWAYS {
    if (packed.encoding < Encoding::kPackedInt8) return load(row + i);
    const Int8Block& block = reinterpret_cast<const Int8Block*>(row)[i / kBlockValues];
    return to_float(load_i8(block.codes + i % kBlockValues)) * block.scale;
  };
  const int size = factors.is_half ? 2 : 4;
  for (int64_t rank = 0; rank < factors.rank; ++rank) {
    shrunk[rank] = factors.scale * row_sum(inputs, [&](int i) FORERUN_ALWAYS {
                     prefetch_far(factors.a + (rank * inputs + i) * size + 4096);
                     return input(i) * load_factor(factors, factors.a, rank * inputs + i);
                   });
  }
}

// An Expansion is what one row's adapter adds to a product: B @ shrunk.
struct Expansion {
  const LoraFactors* factors;  // or null
  const float* shrunk;

  void prefetch(int channel) const {
    if (!factors) return;
    const int64_t bytes = factors->rank * (factors->is_half ? 2 : 4);
    for (int64_t i = 0; i < bytes * kPanelChannels; i += kCacheLine) {
      prefetch_far(factors->b + channel * bytes + i);
    }
  }

  // Adds it to the sums of the panel that begins at `channel`.
  void add_to(float* sums, int channel) const {
    if (!factors) return;
    F32 totals[kBlockVectors] = {};
    for (int64_t rank = 0; rank < factors->rank; ++rank) {
      const int64_t first = channel * factors->rank + rank * kPanelChannels;
      FORERUN_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const F32 weights = load_factor(*factors, factors->b, first + v * kLanes);
        totals[v] = fma(weights, splat(shrunk[rank]), totals[v]);
      }
    }
    for (int v = 0; v < kBlockVectors; ++v) {
      store(sums + v * kLanes, load(sums + v * kLanes) + totals[v]);
    }
  }
};

}  // namespace forerun::FORERUN_ISA
