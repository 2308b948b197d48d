// Says which positions a row of attention sees, on the CPU and on a GPU.
//
// In sparse attention, a row with more whole blocks behind it than it may choose sees only those
// that it has chosen, and then the unfinished block. It takes them as one shorter sequence, whose
// chunks are counted from its own start. Any earlier row sees all, as in plain attention.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA {

// Holds the blocks [begin, end) that lie wholly within what a row may see.
struct WholeBlocks {
  int begin, end;

  FORERUN_INLINE WholeBlocks(const Row& place, int size)
      : begin((place.first_seen + size - 1) / size), end((place.position + 1) / size) {}
};

// Holds one row's choice in an ATTEND. It is false if the row has made none.
struct ChosenBlocks {
  const float* ids = nullptr;
  int size = 0, count = 0, end = 0;  // The last is the position after the row's.

  FORERUN_INLINE ChosenBlocks(const Frame& frame, const Instruction& op, int row) {
    if (op.routes == kAbsent) return;
    const Row& place = frame.place_of(op.input, row);
    size = int(op.first), count = int(frame.buffers[op.routes].width), end = place.position + 1;
    const WholeBlocks whole(place, size);
    if (whole.end - whole.begin > count) ids = frame.row_of(op.routes, row);
  }

  FORERUN_INLINE explicit operator bool() const { return ids; }
  FORERUN_INLINE int length() const { return count * size + end % size; }
  // Returns where a position of the shorter sequence lies in the real one.
  FORERUN_INLINE int position_of(int index) const {
    const int block = index / size, whole = end / size;
    if (block >= count) return lesser(whole * size + index % size, end - 1);
    return lesser(int(ops::nearest_index(ids[block], whole)), whole - 1) * size + index % size;
  }
};

template <class Range>
FORERUN_INLINE Range visible_to(const Frame& frame, const Instruction& op, int row) {
  if (const ChosenBlocks chosen(frame, op, row); chosen) return {0, chosen.length()};
  const Row& place = frame.place_of(op.input, row);
  const int end = place.position + 1, sides = int(op.depth);
  const int window = sides ? sides : int(frame.caches[op.cache].window);
  const int ahead = op.size ? place.span_end - end : 0;
  return {greater(place.first_seen, window ? end - window : 0),
          end + (sides ? lesser(ahead, sides - 1) : ahead)};
}

}  // namespace forerun::FORERUN_ISA
