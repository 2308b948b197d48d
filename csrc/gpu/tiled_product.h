// Computes a product of many rows, as a launch of its own. A block has a tile of four strips, each
// a panel of the weight or of its gate, times some rows. Each warp has a strip and half of those
// rows.
#pragma once

#include "gpu/epilogue.h"
#include "gpu/formats.h"

namespace forerun::gpu {

// A tile's rows are either some in a row, or those that have chosen an expert.
struct ConsecutiveRows {
  int first;

  FORERUN_INLINE Place operator[](int index) const { return {first + index}; }
  static constexpr int expert = 0;
};

struct RoutedRows {
  const Array<uint16_t, 2>* choices;  // each a row past `first`, and which of its choices it is
  int first, expert;

  FORERUN_INLINE Place operator[](int index) const {
    return {first + choices[index][0], choices[index][1], expert};
  }
};

FORERUN_INLINE int strips_of(const Frame& frame, const Instruction& op) {
  return int(divide_up(frame.weights[op.weight].channels, kPanelChannels)) *
         (op.gate == kAbsent ? 1 : 2);
}

// The work area has two stages, each a piece of every strip and the inputs that it meets.
template <class Format, int Tiles, class Places>
class TiledProduct {
 public:
  static constexpr int kRows = 2 * Tiles * kMatrixRows, kRowBytes = Format::kRowBytes;
  static constexpr int kStripBytes = round_up(Format::kPieceBytes, kLineBytes);
  static constexpr int kInputs = kTileStrips * kStripBytes,
                       kStageBytes = kInputs + kRows * kRowBytes;

  // It takes up to kRows of `rows` rows, and the `index`-th four strips.
  FORERUN_INLINE TiledProduct(const Frame& frame, const Instruction& op, Places places, int rows,
                              int index)
      : frame_(frame),
        op_(op),
        places_(places),
        blocks_(Format::blocks_of(frame.weights[op.weight])),
        matrices_(op.gate == kAbsent ? 1 : 2),
        panels_(strips_of(frame, op) / matrices_),
        rows_(lesser(rows, kRows)),
        first_panel_(index * kTileStrips / matrices_) {}

  FORERUN_INLINE void run() const {
    const int panel = first_panel_ + strip() / matrices_;
    const Weight& weight = frame_.weights[strip() % matrices_ ? op_.gate : op_.weight];
    const uint8_t* source =
        panel < panels_ ? Format::panel_of(weight, places_.expert * panels_ + panel) : nullptr;
    const uint16_t* grid = weight.grid;
    const Rows all = Rows::of(frame_, op_.input);
    Inputs inputs;  // of the rows that this warp copies
    unrolled<kRows / kWarps>([&](int i) {
      const Place place = places_[lesser(i * kWarps + warp_index(), rows_ - 1)];
      inputs[i] =
          all[place.row] + place.choice * int(schedule().choice_bytes) + lane_index() * kCopyBytes;
    });
    const bool has_work = source && half() * kRows / 2 < rows_;
    const int lane = lane_index();
    LaneSums<kTiles> totals = {};
    request(source, inputs, 0);
    FORERUN_NO_UNROLL
    for (int first = 0; first < blocks_; first += kUnitBlocks) {
      LaneSums<kTiles> sums = {};
      FORERUN_NO_UNROLL
      for (int block = first; block < first + kUnitBlocks && block < blocks_; block += kMost) {
        wait_copies<0>();
        sync_block();
        if (block + kMost < blocks_) request(source, inputs, block + kMost);
        const uint8_t* stage = stage_of(block);
        const LaneRows rows(stage + kInputs + half() * kRows / 2 * kRowBytes, kRowBytes, kRows,
                            lane);
        if (!has_work) continue;
        Format::template add<kMost>({stage + strip() * kStripBytes}, lesser(kMost, blocks_ - block),
                                    rows, grid, sums);
      }
      totals.each(
          [&](int tile, int row, int c, float& total) { total += sums.values[tile][row][c]; });
    }
    finish(totals);
  }

 private:
  static constexpr int kMost = Format::kPieceBlocks, kTiles = Tiles;
  using Inputs = const uint8_t * [kRows / kWarps];
  static_assert(kWarps == 2 * kTileStrips && kStageBytes % kLineBytes == 0);

  static FORERUN_INLINE int strip() { return warp_index() % kTileStrips; }
  static FORERUN_INLINE int half() { return warp_index() / kTileStrips; }
  static FORERUN_INLINE uint8_t* stage_of(int block) {
    return work_area() + block / kMost % 2 * kStageBytes;
  }

  // Starts to copy the stage that begins at a block.
  FORERUN_INLINE void request(const uint8_t* source, const Inputs& inputs, int block) const {
    uint8_t* stage = stage_of(block);
    const int blocks = lesser(kMost, blocks_ - block);
    if (source) {
      copy_piece<2 * kWarpLanes, Format::kPieceBytes>(
          stage + strip() * kStripBytes,
          source + int64_t(block / Format::kBlocks) * Format::kUnitBytes,
          blocks / Format::kBlocks * Format::kUnitBytes, half() * kWarpLanes + lane_index());
    }
    static_assert(kMost * Format::kInputBytes <= kWarpLanes * kCopyBytes);
    const int offset = lane_index() * kCopyBytes;
    const int rows = offset < blocks * Format::kInputBytes ? rows_ - warp_index() : 0;
    uint8_t* target = stage + kInputs + warp_index() * kRowBytes + offset;
    unrolled<kRows / kWarps>([&](int i) {
      if (i * kWarps < rows)
        copy_async(target + i * kWarps * kRowBytes, inputs[i] + block * Format::kInputBytes);
    });
    commit_copies();
  }

  // Passes the totals through shared memory, where a weight meets its gate and a row is in one
  // piece.
  FORERUN_INLINE void finish(LaneSums<kTiles>& totals) const {
    constexpr int kSize = 8, kPanelLanes = kPanelChannels / kSize;
    constexpr int kRowFloats = kTileStrips * kPanelChannels + 4;  // The rest spreads the banks.
    static_assert(kRows * kRowFloats * sizeof(float) <= 2 * kStageBytes);
    using Values = Array<float, kSize>;
    float* own = work_floats() + (half() * kRows / 2 + lane_index() % 4 * 2) * kRowFloats +
                 strip() * kPanelChannels + lane_index() / 4 * kLaneChannels;
    sync_block();
    unrolled<2 * kTiles>([&](int i) {
      store(own + (i / 2 * kMatrixRows + i % 2) * kRowFloats, totals.of_row(i / 2, i % 2));
    });
    sync_block();
    const Epilogue epilogue(frame_, op_);
    // These are worked out anew, since the sums have left no register to keep them in.
    const int matrices = op_.gate == kAbsent ? 1 : 2;
    const int row_lanes = kTileStrips / matrices * kPanelLanes, items = rows_ * row_lanes;
    const int place = lane_index() % row_lanes;
    const int panel = place / kPanelLanes, column = place % kPanelLanes * kSize;
    const int channel = (first_panel_ + panel) * kPanelChannels + column;
    const bool has_channel = channel - column < frame_.weights[op_.weight].channels;
    const float* first = work_floats() + panel * matrices * kPanelChannels + column;
    FORERUN_NO_UNROLL
    for (int item = thread_index(); item - item % kWarpLanes < items; item += kThreads) {
      const int row = item / row_lanes;
      const float* sums = first + row * kRowFloats;
      epilogue.finish(item < items && has_channel ? places_[row] : Place{kAbsent}, channel,
                      load<Values>(sums), load<Values>(sums + (matrices - 1) * kPanelChannels));
    }
  }

  const Frame& frame_;
  const Instruction& op_;
  const Places places_;
  const int blocks_, matrices_, panels_, rows_, first_panel_;
};

// Neighbouring blocks have the same weights, which then come from memory once.
template <class Format>
FORERUN_INLINE void multiply_tile(const Frame& frame, const Instruction& op) {
  using Product = TiledProduct<Format, Format::kRowTiles, ConsecutiveRows>;
  const int rows = frame.rows_in(op.output), tiles = int(divide_up(rows, Product::kRows));
  const int first = block_index() % tiles * Product::kRows;
  Product(frame, op, {first}, rows - first, block_index() / tiles).run();
}

}  // namespace forerun::gpu
