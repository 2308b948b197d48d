// Computes EXPERTS for many rows. A block takes four strips of one expert, lists the rows that have
// chosen it, and multiplies those a tile at a time.
#pragma once

#include "gpu/tiled_product.h"

namespace forerun::gpu {

// Lists the choices of an expert among kRoutedRows rows, and returns their number.
FORERUN_INLINE int list_choices(const Frame& frame, const Instruction& op, int first, int expert,
                                Array<uint16_t, 2>* list) {
  constexpr int kOwn = kRoutedRows / kThreads;
  const int choices = int(frame.buffers[op.routes].width / 2), rows = frame.rows_in(op.output);
  int found[kOwn], count = 0, before = 0;
  unrolled<kOwn>([&](int i) {
    const int row = first + thread_index() * kOwn + i;
    found[i] = kAbsent;
    for (int choice = 0; choice < choices && row < rows; ++choice) {
      if (own_expert(context().command.stream, frame.row_of(op.routes, row)[choice]) == expert)
        found[i] = choice;
    }
    count += found[i] != kAbsent;
  });
  for (int half = 1; half < kWarpLanes; half *= 2) {
    const int other = exchange(count, half);
    before += lane_index() & half ? other : 0, count += other;
  }
  int* of_warps = reinterpret_cast<int*>(list + kRoutedRows);
  if (lane_index() == 0) of_warps[warp_index()] = count;
  sync_block();
  count = 0;
  unrolled<kWarps>([&](int warp) {
    before += warp < warp_index() ? of_warps[warp] : 0, count += of_warps[warp];
  });
  unrolled<kOwn>([&](int i) {
    if (found[i] != kAbsent)
      list[before++] = {{uint16_t(thread_index() * kOwn + i), uint16_t(found[i])}};
  });
  sync_block();
  return count;
}

// Writes the zeros of the choices that no block lists.
FORERUN_INLINE void clear_foreign(const Frame& frame, const Instruction& op) {
  const Buffer& output = frame.buffers[op.output];
  const int choices = int(frame.buffers[op.routes].width / 2);
  const int words =
      int(output.width / choices / kBlockValues * block_bytes(output) / sizeof(float));
  FORERUN_NO_UNROLL
  for (int pair = block_index(); pair < frame.rows_in(op.output) * choices; pair += num_blocks()) {
    const int row = pair / choices, choice = pair % choices;
    if (own_expert(context().command.stream, frame.row_of(op.routes, row)[choice]) != kAbsent)
      continue;
    each_index(words, [&](int i) { frame.row_of(op.output, row)[choice * words + i] = 0; });
  }
}

template <class Format>
FORERUN_INLINE void multiply_experts(const Frame& frame, const Instruction& op) {
  using Product = TiledProduct<Format, kExpertRows / (2 * kMatrixRows), RoutedRows>;
  const int tiles = int(divide_up(strips_of(frame, op), kTileStrips)),
            expert = block_index() / tiles;
  auto* list = reinterpret_cast<Array<uint16_t, 2>*>(work_area() + 2 * Product::kStageBytes);
  clear_foreign(frame, op);
  FORERUN_NO_UNROLL
  for (int first = 0; first < frame.rows_in(op.output); first += kRoutedRows) {
    const int count = list_choices(frame, op, first, expert, list);
    FORERUN_NO_UNROLL
    for (int done = 0; done < count; done += Product::kRows) {
      if (done) sync_block();
      Product(frame, op, {list + done, first, expert}, count - done, block_index() % tiles).run();
    }
  }
}

}  // namespace forerun::gpu
