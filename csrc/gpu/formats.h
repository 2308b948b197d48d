// Finds the kernels of a weight format, among those that the model has.
#pragma once

#include "gpu/command.h"
#include "gpu/float_format.h"
#include "gpu/integer_format.h"
#include "gpu_model.h"

namespace forerun::gpu {

// Adds to a format the sizes that backends/cuda/sizes.py has chosen for it.
template <int PieceBlocks, int RowTiles, int RowBytes, class Format>
struct Sized : Format {
  static constexpr int kPieceBlocks = PieceBlocks, kRowTiles = RowTiles, kRowBytes = RowBytes;
  static constexpr int kPieceBytes = PieceBlocks / Format::kBlocks * Format::kUnitBytes;

  // Returns the blocks of a row of inputs, in whole units.
  static FORERUN_INLINE int blocks_of(const Weight& weight) {
    return int(round_up(weight.blocks(), Format::kBlocks));
  }
  static FORERUN_INLINE const uint8_t* panel_of(const Weight& weight, int64_t panel) {
    return weight.data + panel * (blocks_of(weight) / Format::kBlocks) * Format::kUnitBytes;
  }
};

// Calls body(an object of that format's type).
template <class Body>
FORERUN_INLINE void with_format(int format, Body body) {
#define FORERUN_FORMAT(number, name, ...) \
  if (format == number) return body(Sized<__VA_ARGS__>{});
  FORERUN_GPU_FORMATS(FORERUN_FORMAT)
#undef FORERUN_FORMAT
}

// Decodes a channel of the command's table. All threads of a block share this.
FORERUN_INLINE void decode_channel(const Weight& table, int channel, float* values) {
  with_format(int(schedule().format), [&](auto format) {
    format.decode(format.panel_of(table, channel / kPanelChannels), channel % kPanelChannels,
                  table.blocks(), table.grid, values);
  });
}

}  // namespace forerun::gpu
