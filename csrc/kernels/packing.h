// Writes activations in the form in which a product reads them.
#pragma once

#include "kernels/api.h"
#include "kernels/int8_block.h"
#include "kernels/prefetch.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA {

constexpr int kBlockVectors = kBlockValues / kLanes;

// Compared as integers, NaN is the largest magnitude, so it reaches the scale and the result.
FORERUN_INLINE float largest_magnitude(const F32* values, int count) {
  I32 magnitudes = {};
  for (int i = 0; i < count; ++i) {
    const I32 magnitude = (I32)values[i] & 0x7fffffff;
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  const int32_t bits = max_lanes(magnitudes);
  return load<float>(&bits);
}

// Returns the offsets for a Dot that sums pairs. Each lane of a half's `sums` adds up codes at one
// place of a quad.
FORERUN_INLINE Int8Block::Offsets paired_offsets(const I32 (&sums)[2], int32_t zero_point) {
  const auto reduced = [](I32 half) {
    return sum_lanes((lane_indices(0) & 2) != 0 ? half * 65536 : half);
  };
  const auto offset = [factor = -offset_factor(zero_point)](int32_t both) {
    const int32_t low = int16_t(both);
    return pair_of(factor * low, factor * ((both - low) / 65536));
  };
  const int32_t first = reduced(sums[0]), second = reduced(sums[1]);
  return {offset(first + second), {offset(first), offset(second)}};
}

// Rounds a block of values so that `largest` is 127. For weights with no zero point, it returns the
// sum of the codes.
FORERUN_INLINE int32_t encode(const F32* values, float largest, int32_t zero_point,
                              Int8Block& block) {
  block.scale = scale_for(largest);
  if (!has_codes(largest)) {
    std::memset(block.codes, 0, sizeof block.codes);
    block.offsets = {};
    return 0;
  }
  I32 sums[2] = {};
  for (int i = 0; i < kBlockVectors; ++i) {
    const I32 codes = rounded_part(values[i] * (127.0f / largest) + kRounder);
    store_i8(block.codes + i * kLanes, codes);
    sums[2 * i / kBlockVectors] += codes;
  }
  if (kSumsPairs && zero_point) {
    block.offsets = paired_offsets(sums, zero_point);
    return 0;
  }
  const int32_t both = sum_lanes(sums[0] + sums[1] * 65536);
  const int32_t first = int16_t(both), second = (both - first) / 65536;
  block.set_sums(first, second, zero_point);
  return first + second;
}

// Writes `Blocks` blocks of a packed row from block `first` on, with one scale.
template <int Blocks>
FORERUN_INLINE void pack_blocks(const F32* values, const Buffer& packed, void* row, int first) {
  if (packed.encoding < Encoding::kPackedInt8) {
    float* target = static_cast<float*>(row) + first * kBlockValues;
    FORERUN_UNROLL
    for (int i = 0; i < Blocks * kBlockVectors; ++i) store(target + i * kLanes, values[i]);
    return;
  }
  Int8Block* blocks = static_cast<Int8Block*>(row) + first;
  const float largest = largest_magnitude(values, Blocks * kBlockVectors);
  for (int i = 0, previous = 0; i < Blocks; ++i) {
    const int sum = encode(values + i * kBlockVectors, largest, int(packed.zero_point), blocks[i]);
    if (i % 2 && !packed.zero_point) blocks[i - 1].sums.pair_of_blocks = pair_of(previous, sum);
    previous = sum;
  }
}

template <int Blocks>
void pack_row(const Frame& frame, const Instruction& op, int row) {
  const Buffer& packed = frame.buffers[op.output];
  const int width = int(packed.width);
  const float* input = frame.row_of(op.input, row);
  const float* weight = op.weight == kAbsent ? nullptr : frame.weights[op.weight].vector();
  prefetch_bytes(input, width * sizeof(float));
  prefetch_bytes<true>(frame.row_of(op.output, row), blocks_in(packed) * block_bytes(packed));
  const float normaliser = weight ? inverse_rms(input, width, float(op.scalar)) : 1.0f;

  for (int block = 0; block * kBlockValues < width; block += Blocks) {
    F32 values[Blocks * kBlockVectors];
    for (int i = 0; i < Blocks * kBlockVectors; ++i) {
      const int index = block * kBlockValues + i * kLanes;
      values[i] = load_within(input, index, width, 0);
      if (weight) values[i] = values[i] * normaliser * load_within(weight, index, width, 0);
    }
    pack_blocks<Blocks>(values, packed, frame.row_of(op.output, row), block);
  }
}

}  // namespace forerun::FORERUN_ISA
