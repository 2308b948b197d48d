// Writes activations in the form in which a product reads them, as kernels/packing.h does. A GPU's
// weights are made signed as they are read, so its blocks need no offsets.
#pragma once

#include "gpu/row_sums.h"
#include "kernels/int8_block.h"

namespace forerun::gpu {

// Holds a lane's values, rounded under the scale of all those in `Lanes` neighbouring lanes.
template <int Size>
struct Rounded {
  Array<int8_t, Size> codes;
  float scale;
  int sum;

  template <int Lanes>
  static FORERUN_INLINE Rounded of(const Array<float, Size>& values) {
    int32_t bits = 0;  // Compared as integers, NaN is the largest magnitude.
    unrolled<Size>([&](int i) { bits = greater(bits, bit_cast<int32_t>(values[i]) & 0x7fffffff); });
    const float largest = bit_cast<float>(largest_over<Lanes>(bits));
    const float factor = 127.0f / (has_codes(largest) ? largest : 1);
    Rounded rounded = {{}, scale_for(largest), 0};
    unrolled<Size>([&](int i) {
      const int code = has_codes(largest) ? rounded_part(values[i] * factor + kRounder) : 0;
      rounded.codes[i] = int8_t(code);
      rounded.sum += code;
    });
    return rounded;
  }
};

// Stores each lane's values from `column` on, in a row of any encoding. Neighbouring lanes have
// neighbouring values, and `Blocks` blocks share a scale. A lane with no row only takes part.
template <int Blocks, int Size>
FORERUN_INLINE void pack_values(const Array<float, Size>& values, int encoding, bool has_minima,
                                uint8_t* row, int column) {
  constexpr int kBlockLanes = kBlockValues / Size;
  if (encoding < Encoding::kPackedInt8) {
    if (row) store(row + column * sizeof(float), values);
    return;
  }
  const auto rounded = Rounded<Size>::template of<Blocks * kBlockLanes>(values);
  int first = 0, second = 0, of_next = 0;
  if (has_minima) {
    first = sum_over<kBlockLanes / 2>(rounded.sum);
    second = exchange(first, kBlockLanes / 2);
    if (Blocks > 1) of_next = exchange(first + second, kBlockLanes);
  }
  if (!row) return;
  Int8Block& block = reinterpret_cast<Int8Block*>(row)[column / kBlockValues];
  store(block.codes + column % kBlockValues, rounded.codes);
  if (column % kBlockValues) return;
  block.scale = rounded.scale;
  block.set_sums(first, second, 0);
  block.sums.pair_of_blocks = pair_of(first + second, of_next);
}

// Rows says where some rows lie, in global or in shared memory.
struct Rows {
  uint8_t* first;
  int stride;  // in bytes

  static FORERUN_INLINE Rows of(const Frame& frame, int64_t buffer, int row = 0) {
    return {reinterpret_cast<uint8_t*>(frame.row_of(buffer, row)),
            int(frame.buffers[buffer].stride)};
  }
  FORERUN_INLINE uint8_t* operator[](int row) const { return first + int64_t(row) * stride; }
};

// Packs rows, and first norms them if there are gains. A warp takes each segment. `room` is
// row_sums()'s.
FORERUN_INLINE void pack_rows(Rows source, int rows, const Weight* gains, float epsilon,
                              const Buffer& packed, Rows target, float* room) {
  constexpr int kSize = kSegmentValues / kWarpLanes;
  using Values = Array<float, kSize>;
  struct Loaded {
    Values values, gains;
  };
  const int width = int(packed.width), segments = int(divide_up(width, kSegmentValues));
  const int encoding = int(packed.encoding), columns = int(blocks_in(packed)) * kBlockValues;
  const bool has_minima = !packed.zero_point;
  const float *weights = nullptr, *factors = nullptr;
  if (gains) {
    prefetch_vector(*gains);
    weights = gains->vector();
    factors = normalisers(reinterpret_cast<const float*>(source.first), rows, width,
                          source.stride / sizeof(float), epsilon, room);
  }
  const auto column_of = [&](int item) {
    return item % segments * kSegmentValues + lane_index() * kSize;
  };
  const auto read = [&](int item) {  // Rows and vectors are padded to whole reads.
    const int column = lesser(column_of(item), (width - 1) / kSize * kSize);
    return Loaded{load<Values>(source[item / segments] + column * sizeof(float)),
                  weights ? load<Values>(weights + column) : Values{}};
  };
  in_batches<2>(warp_index(), rows * segments, kWarps, read, [&](int item, Loaded& own) {
    const int row = item / segments, column = column_of(item);
    if (weights) {
      const float factor = factors[row];
      unrolled<kSize>([&](int i) { own.values[i] = own.values[i] * factor * own.gains[i]; });
    }
    unrolled<kSize>([&](int i) { own.values[i] = column + i < width ? own.values[i] : 0; });
    uint8_t* place = column < columns ? target[row] : nullptr;
    if (encoding == Encoding::kPackedUnits) {
      pack_values<kUnitBlocks>(own.values, encoding, has_minima, place, column);
    } else {
      pack_values<1>(own.values, encoding, has_minima, place, column);
    }
  });
}

}  // namespace forerun::gpu
