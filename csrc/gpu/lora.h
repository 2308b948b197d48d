// Reads a LoRA adapter's factors, and adds the second of its products, as kernels/lora.h does.
#pragma once

#include "gpu/command.h"

namespace forerun::gpu {

FORERUN_INLINE float factor_at(const LoraFactors& factors, const uint8_t* matrix, int64_t index) {
  return factors.is_half ? from_half(load<uint16_t>(matrix + 2 * index)) : load(matrix + 4 * index);
}

// Adds B @ shrunk to a lane's channels, if the row's adapter has factors for the weight of that
// number.
template <int Size>
FORERUN_INLINE void expand(const Frame& frame, int64_t shrunk, int64_t number, int row, int channel,
                           Array<float, Size>& sums) {
  const LoraFactors* factors = shrunk == kAbsent ? nullptr : frame.factors_of(shrunk, row, number);
  if (!factors) return;
  const int rank = int(factors->rank), in_panel = channel % kPanelChannels;
  const int64_t first = int64_t(channel - in_panel) * rank + in_panel;
  const float* inputs = frame.row_of(shrunk, row);
  float totals[Size] = {};
  for (int i = 0; i < rank; ++i) {
    unrolled<Size>([&](int c) {
      totals[c] = fma(factor_at(*factors, factors->b, first + i * kPanelChannels + c), inputs[i],
                      totals[c]);
    });
  }
  unrolled<Size>([&](int c) { sums[c] += totals[c]; });
}

}  // namespace forerun::gpu
