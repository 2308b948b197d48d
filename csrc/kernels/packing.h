// Defines the layout in which a product reads its activations, and the code that writes it.
#pragma once

#include "kernels/api.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA {

constexpr int kBlockVectors = kBlockValues / kLanes;

struct FloatBlock {
  float values[kBlockValues];
};

struct alignas(16) Int8Block {
  int8_t codes[kBlockValues];
  float scale;
  float total;         // scale * sum(codes), which meets a format's minimum
  int32_t offsets[2];  // -(the weights' zero point) * sum(codes): of the block, or of each half
};
static_assert(sizeof(Int8Block) == kPackedInt8Bytes);

FORERUN_INLINE void encode(const F32 (&values)[kBlockVectors], const Buffer&, FloatBlock& block) {
  FORERUN_UNROLL
  for (int i = 0; i < kBlockVectors; ++i) store(block.values + i * kLanes, values[i]);
}

FORERUN_INLINE void encode(const F32 (&values)[kBlockVectors], const Buffer& packed,
                           Int8Block& block) {
  // Compared as integers, NaN is the largest magnitude, so it reaches the scale and the result.
  I32 magnitudes = {};
  for (const F32& value : values) {
    const I32 magnitude = (I32)value & 0x7fffffff;
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  const int32_t largest_bits = max_lanes(magnitudes);
  const float largest = load<float>(&largest_bits);
  block.scale = largest / 127.0f;
  if (!(largest > 1e-30f && largest < kInfinity)) {
    std::memset(block.codes, 0, sizeof block.codes);
    block.total = 0;
    block.offsets[0] = block.offsets[1] = 0;
    return;
  }
  I32 sums[2] = {};
  for (int i = 0; i < kBlockVectors; ++i) {
    const I32 codes = rounded_part(values[i] * (127.0f / largest) + kRounder);
    store_i8(block.codes + i * kLanes, codes);
    sums[2 * i / kBlockVectors] += codes;
  }
  const int32_t sum = sum_lanes(sums[0] + sums[1]);
  const int32_t second = packed.encoding == Encoding::kPackedHalves ? sum_lanes(sums[1]) : 0;
  block.total = block.scale * float(sum);
  block.offsets[0] = int32_t(-packed.zero_point) * (sum - second);
  block.offsets[1] = int32_t(-packed.zero_point) * second;
}

template <class Block>
void pack_row(const Frame& frame, const Instruction& op, int row) {
  const Buffer& packed = frame.buffers[op.output];
  const int width = int(packed.width);
  const float* input = frame.row_of(op.input, row);
  const float* weight = op.weight == kAbsent ? nullptr : frame.weights[op.weight].vector();
  const float normaliser = weight ? inverse_rms(input, width, float(op.scalar)) : 1.0f;

  Block* block = reinterpret_cast<Block*>(frame.row_of(op.output, row));
  for (int column = 0; column < width; column += kBlockValues, ++block) {
    F32 values[kBlockVectors];
    for (int i = 0; i < kBlockVectors; ++i) {
      const int index = column + i * kLanes;
      values[i] = load_within(input, index, width, 0);
      if (weight) values[i] = values[i] * normaliser * load_within(weight, index, width, 0);
    }
    encode(values, packed, *block);
  }
}

}  // namespace forerun::FORERUN_ISA
