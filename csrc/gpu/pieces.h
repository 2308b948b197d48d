// Defines how a piece of a panel, which is a few of its units, lies in shared memory.
//
// Weights keep the CPU's layout, so lane 4g + t reads the channels 4g to 4g + 3 of a line that t
// chooses. Lines are 128 bytes, and so would meet in the same banks. The copy therefore swizzles
// them: each of four lines in turn has its 32-byte quarters in another order.
#pragma once

#include "gpu/lanes.h"

namespace forerun::gpu {

constexpr int kSwizzleBytes = 512, kCopyBytes = 16;
constexpr int kLaneChannels = 4, kMatrixRows = 8;  // of a lane, and of the matrix instruction

FORERUN_INLINE int swizzled(int offset) { return offset ^ (offset >> 2 & 0x60); }

template <int Step, int Most, int At = 0>
FORERUN_INLINE void copy_every(uint8_t* target, const uint8_t* source, int bytes) {
  if constexpr (At < Most) {
    if (At < bytes) copy_async<At>(target, source);
    copy_every<Step, Most, At + Step>(target, source, bytes);
  }
}

// Starts to copy a piece of up to `Most` bytes. `rank` is this thread's among `Threads`.
template <int Threads, int Most>
FORERUN_INLINE void copy_piece(uint8_t* target, const uint8_t* source, int bytes, int rank) {
  static_assert(Threads * kCopyBytes % kSwizzleBytes == 0);
  const int own = rank * kCopyBytes;
  copy_every<Threads * kCopyBytes, Most>(target + swizzled(own), source + own, bytes - own);
}

// Both of these read at the sum of an offset that all lanes share and one of a lane's own.
struct CopiedPiece {
  const uint8_t* start;

  template <class Value>
  FORERUN_INLINE Value at(int common, int own) const {
    const int rest = common & (kSwizzleBytes - 1);  // Few values of it need an address each.
    return load<Value>(start + (common - rest) + swizzled(rest + own));
  }
  // Reads within a row of 32 bytes. One that `IsQuarter` moves as a whole, and needs no new
  // address.
  template <class Value, bool IsQuarter>
  FORERUN_INLINE Value in_row(int common, int own) const {
    return IsQuarter ? load<Value>(start + own + swizzled(common)) : at<Value>(common, own);
  }
};

struct StoredPiece {
  const uint8_t* start;

  template <class Value>
  FORERUN_INLINE Value at(int common, int own) const {
    return load<Value>(start + common + own);
  }
  template <class Value, bool>
  FORERUN_INLINE Value in_row(int common, int own) const {
    return at<Value>(common, own);
  }
};

// Holds the sums of lane 4g + t, for its four channels and the rows 2t and 2t + 1 of each tile.
template <int Tiles, class Sum = float>
struct LaneSums {
  Sum values[Tiles][2][kLaneChannels];

  FORERUN_INLINE Array<Sum, kLaneChannels> of_row(int tile, int row) const {
    const auto& own = values[tile][row];
    return {{own[0], own[1], own[2], own[3]}};
  }
  // Calls body(tile, row, channel, the sum) for each.
  template <class Body>
  FORERUN_INLINE void each(Body body) {
    unrolled<Tiles * 2 * kLaneChannels>([&](int i) {
      const int tile = i / (2 * kLaneChannels), row = i / kLaneChannels % 2;
      body(tile, row, i % kLaneChannels, values[tile][row][i % kLaneChannels]);
    });
  }
};

// Says where a lane finds the packed rows of its tiles, from the piece's first input on.
struct LaneRows {
  int g, t;
  const uint8_t *operand, *pair[2];  // the rows g, 2t and 2t + 1 of the first tile
  int tile_bytes;

  // Past the last of `count` rows, it reads that one again.
  FORERUN_INLINE LaneRows(const uint8_t* first, int stride, int count, uint32_t lane)
      : g(lane / 4),
        t(lane % 4),
        operand(first + lesser(g, count - 1) * stride),
        pair{first + lesser(t * 2, count - 1) * stride,
             first + lesser(t * 2 + 1, count - 1) * stride},
        tile_bytes(kMatrixRows * stride) {}
};

}  // namespace forerun::gpu
