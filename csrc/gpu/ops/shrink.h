// SHRINK is the first of an adapter's two products. LINEAR does the second.
#pragma once

#include "gpu/lora.h"
#include "gpu/row_sums.h"
#include "kernels/int8_block.h"

namespace forerun::gpu::ops {

struct Shrink {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const LoraFactors* found = frame.factors_of(op.output, row, schedule().weight_number);
    if (!found) return;
    const LoraFactors factors = *found;
    const Buffer& packed = frame.buffers[op.input];
    const float* values = frame.row_of(op.input, row);
    const int inputs = int(round_up(packed.width, kBlockValues));
    const bool is_float = packed.encoding < Encoding::kPackedInt8;
    const int most = kWorkBytes / sizeof(float) / (1 + int(divide_up(inputs, kSegmentValues)));
    // All rounds are equally long, so that each thread's sums stay in its own places.
    FORERUN_NO_UNROLL
    for (int first = 0; first < factors.rank; first += most) {
      const auto term = [&](int rank, int i) {
        const Int8Block& block = reinterpret_cast<const Int8Block*>(values)[i / kBlockValues];
        const float input =
            is_float ? values[i] : float(block.codes[i % kBlockValues]) * block.scale;
        return input * factor_at(factors, factors.a,
                                 lesser<int64_t>(first + rank, factors.rank - 1) * inputs + i);
      };
      const int count = lesser(int(factors.rank) - first, most);
      const float* sums = row_sums(lesser(int(factors.rank), most), inputs, work_floats(), term,
                                   [&](float sum) { return factors.scale * sum; });
      each_index(count, [&](int rank) { frame.row_of(op.output, row)[first + rank] = sums[rank]; });
    }
  }
};

}  // namespace forerun::gpu::ops
