// Multiplies block-quantized weights with int8 activations on the matrix units. The sums are exact
// integers, and are scaled and added as in kernels/integer_tile.h.
#pragma once

#include "gpu/block_codes.h"
#include "gpu/unit_header.h"
#include "kernels/int8_block.h"

namespace forerun::gpu {

// Holds the kernels of one block format. The parameters are those of IntegerProduct.
template <int Bits, int ZeroPoint, int Groups = 1, int Kind = Header::kHalves, int Book = kAbsent,
          int Shift = 0, int IndexBits = 0, int Step = 1, int Span = 1>
struct IntegerFormat {
  static constexpr bool kHasMinimum = ZeroPoint == 0, kTakesNeighbours = Groups == 1 && Bits < 8;
  using Sizes = HeaderSizes<Kind, kHasMinimum, Groups>;
  static constexpr bool kHasFactors = Sizes::kBlocks > 1;
  static constexpr int kBlocks = Span * Sizes::kBlocks, kInputBytes = sizeof(Int8Block);
  static constexpr int kUnitBytes =
      Sizes::kBytes + unit_lines(Bits, Book, IndexBits, kBlocks) * kLineBytes;
  // A code at the top of its byte loses a zero point in the middle of its range by the flip of one
  // bit, and is then so many bits too large.
  static constexpr bool kIsCentred = Book == kAbsent && Step == 1 && ZeroPoint == 1 << (Bits - 1);
  static constexpr int kUp = kIsCentred ? 8 - Bits : 0;
  template <class Piece>
  using Scaling = UnitHeader<Piece, Kind, kHasMinimum, Groups, Shift>;

  // Returns one of a lane's two quads of a block, as signed bytes.
  template <int Half, class Piece>
  static FORERUN_INLINE Words codes(const Piece& piece, int unit, int block, int g, int t,
                                    const uint16_t* grid) {
    const int lines = unit + Sizes::kBytes;
    Words words;
    [[maybe_unused]] const int quad = quad_of(kTakesNeighbours, t, Half);
    if constexpr (has_ternary_grid(Book, IndexBits)) {
      words = ternary_codes<IndexBits>(piece, lines, block, g, quad, grid);
    } else if constexpr (IndexBits > 0) {
      words = grid_codes<Bits, IndexBits>(piece, lines, block, g, quad, grid);
    } else {
      const int first = lines + block * Bits * kLineBytes;
      words = packed_codes<Bits, kTakesNeighbours, Half, kUp + Step - 1>(piece, first, g, t);
    }
    FORERUN_UNROLL
    for (uint32_t& word : words.items) {
      if constexpr (Book != kAbsent) {
        word = look_up<Book>(word);
      } else if constexpr (!kHasMinimum) {
        if constexpr (!kIsCentred) word += (0x80 - ZeroPoint) * kEachByte;
        word ^= 0x80 * kEachByte;
      }
    }
    return words;
  }

  static FORERUN_INLINE const Int8Block& input(const uint8_t* row, const LaneRows& rows, int tile,
                                               int block) {
    return reinterpret_cast<const Int8Block*>(row + tile * rows.tile_bytes)[block];
  }

  // Calls take(group, tile, row, channel, start + the sum) for a block of the unit at `unit`.
  // `index` counts the blocks of the piece.
  template <int Tiles, class Take>
  static FORERUN_INLINE void dot_block(const CopiedPiece& piece, int unit, int index,
                                       const LaneRows& rows, const uint16_t* grid, int start,
                                       Take take) {
    const int g = rows.g, t = rows.t, block = index % kBlocks;
    const Words halves[] = {codes<0>(piece, unit, block, g, t, grid),
                            codes<1>(piece, unit, block, g, t, grid)};
    unrolled<Tiles>([&](int tile) {
      const int8_t* quads = input(rows.operand, rows, tile, index).codes;
      const auto b = kTakesNeighbours ? load<Array<uint32_t, 2>>(quads + 8 * t)
                                      : Array<uint32_t, 2>{{load<uint32_t>(quads + 4 * t),
                                                            load<uint32_t>(quads + 4 * t + 16)}};
      unrolled<2 * Groups>([&](int i) {
        const int group = i / 2, c = i % 2 * 2;
        int sums[4];
        if constexpr (Groups == 1) {
          multiply_32({halves[0][c], halves[0][c + 1], halves[1][c], halves[1][c + 1]}, b.items,
                      start, sums);
        } else {
          multiply_16({halves[group][c], halves[group][c + 1]}, b[group], start, sums);
        }
        unrolled<4>([&](int k) { take(group, tile, k % 2, c + k / 2, sums[k]); });
      });
    });
  }

  // Adds a block that has no factors. An integer sum that starts at the bits of kStart is that
  // float plus the sum, so it needs no conversion, and the FMA that scales it takes kStart off
  // again.
  template <int Tiles>
  static FORERUN_INLINE void add_block(const CopiedPiece& piece, int index, const LaneRows& rows,
                                       LaneSums<Tiles>& sums) {
    constexpr float kStart = kRounder / (1 << kUp);
    const Scaling<CopiedPiece> header = {piece, index / kBlocks * kUnitBytes, rows.g};
    Scales scales[Groups];
    unrolled<Groups>([&](int group) { scales[group] = header.scales(group); });
    float of_rows[Tiles][2];
    unrolled<2 * Tiles>(
        [&](int i) { of_rows[i / 2][i % 2] = input(rows.pair[i % 2], rows, i / 2, index).scale; });
    const auto add = [&](int group, int tile, int row, int c, int dot) {
      const float scale = of_rows[tile][row];
      float& sum = sums.values[tile][row][c];
      sum = fma(fma(bit_cast<float>(dot), scale, -kStart * scale), scales[group][c], sum);
    };
    dot_block<Tiles>(piece, header.start, index, rows, nullptr, bit_cast<int>(kStart), add);
    if constexpr (kHasMinimum) {
      const Scales minima = header.scales(Groups);
      sums.each([&](int tile, int row, int c, float& sum) {
        sum = fma(input(rows.pair[row], rows, tile, index).sums.total, minima[c], sum);
      });
    }
  }

  // Adds a unit whose groups have factors, which is a whole piece.
  template <int Tiles>
  static FORERUN_INLINE void add_unit(const CopiedPiece& piece, const LaneRows& rows,
                                      const uint16_t* grid, LaneSums<Tiles>& sums) {
    const Scaling<CopiedPiece> header = {piece, 0, rows.g};
    LaneSums<Tiles, int> totals = {};
    const auto add_totals = [&](int which, int up) {
      const Scales scales = header.scales(which);
      totals.each([&](int tile, int row, int c, int& total) {
        float& sum = sums.values[tile][row][c];
        sum = fma(float(total >> up) * input(rows.pair[row], rows, tile, 0).scale, scales[c], sum);
        total = 0;
      });
    };
    unrolled<kBlocks>([&](int block) {
      uint32_t factors[Groups];
      unrolled<Groups>([&](int group) { factors[group] = header.factors(block * Groups + group); });
      const auto add = [&](int group, int tile, int row, int c, int dot) {
        totals.values[tile][row][c] += dot * signed_byte(factors[group], c);
      };
      dot_block<Tiles>(piece, 0, block, rows, grid, 0, add);
    });
    add_totals(0, kUp);
    if constexpr (kHasMinimum) {
      unrolled<kBlocks * Groups / 2>([&](int pair) {
        const uint32_t first = header.factors(2 * pair, true);
        const uint32_t second = header.factors(2 * pair + 1, true);
        totals.each([&](int tile, int row, int c, int& total) {
          const Int8Block::Sums& own = input(rows.pair[row], rows, tile, 2 * pair / Groups).sums;
          total = dot_pair(Groups == 1 ? own.pair_of_blocks : own.pair_of_halves,
                           pick_bytes(first, second, 0x40 + 0x11 * c), total);
        });
      });
      add_totals(1, 0);
    }
  }

  // Adds a piece that has `blocks` blocks, of up to `Most`, to the sums of its segment.
  template <int Most, int Tiles>
  static FORERUN_INLINE void add(const CopiedPiece& piece, int blocks, const LaneRows& rows,
                                 const uint16_t* grid, LaneSums<Tiles>& sums) {
    if constexpr (kHasFactors) {
      add_unit(piece, rows, grid, sums);
    } else if (blocks == Most) {
      unrolled<Most>([&](int block) { add_block(piece, block, rows, sums); });
    } else {
      FORERUN_NO_UNROLL
      for (int block = 0; block < blocks; ++block) add_block(piece, block, rows, sums);
    }
  }

  // Does the same for a few rows, whose sums lie at sums[row][channel] unless the piece `opens`.
  template <int Most>
  static FORERUN_HOT void add_few(const CopiedPiece& piece, int blocks, const uint8_t* inputs,
                                  int stride, int rows, const uint16_t* grid, bool opens,
                                  uint32_t lane, float* sums) {
    using Four = Array<float, kLaneChannels>;
    FORERUN_NO_UNROLL
    for (int first = 0; first < rows; first += kMatrixRows) {
      const int row = first + lane % 4 * 2;
      float* place = sums + row * kPanelChannels + lane / 4 * kLaneChannels;
      LaneSums<1> own = {};
      unrolled<2>([&](int i) {
        if (Most == kUnitBlocks || opens || row + i >= rows) return;
        const Four earlier = load<Four>(place + i * kPanelChannels);
        unrolled<kLaneChannels>([&](int c) { own.values[0][i][c] = earlier[c]; });
      });
      add<Most>(piece, blocks, {inputs + first * stride, stride, rows - first, lane}, grid, own);
      unrolled<2>([&](int i) {
        if (row + i < rows) store(place + i * kPanelChannels, own.of_row(0, i));
      });
    }
  }

  // Decodes one channel of a panel into whole blocks of floats. All threads of a block share this.
  static FORERUN_INLINE void decode(const uint8_t* panel, int channel, int blocks,
                                    const uint16_t* grid, float* values) {
    const int g = channel / kLaneChannels;
    const auto own = [&](const auto& four) {
      const int c = channel % kLaneChannels;
      return c == 0 ? four[0] : c == 1 ? four[1] : c == 2 ? four[2] : four[3];
    };
    each_index(4 * blocks, [&](int i) {
      const int t = i % 4, block = i / 4 % kBlocks;
      const StoredPiece piece = {panel + int64_t(i / 4 / kBlocks) * kUnitBytes};
      const Scaling<StoredPiece> header = {piece, 0, g};
      const uint32_t halves[] = {own(codes<0>(piece, 0, block, g, t, grid)),
                                 own(codes<1>(piece, 0, block, g, t, grid))};
      unrolled<2>([&](int half) {
        const int group = block * Groups + half % Groups;
        const auto scale = [&](bool is_minimum) {
          if (!kHasFactors) return own(header.scales(half % Groups + is_minimum));
          const uint32_t factors = header.factors(group, is_minimum);
          return own(header.scales(is_minimum)) *
                 float(signed_byte(factors, channel % kLaneChannels));
        };
        Array<float, 4> quad;
        unrolled<4>([&](int k) {
          quad[k] = scale(false) * float(signed_byte(halves[half], k) >> kUp);
          if (kHasMinimum) quad[k] += scale(true);
        });
        store(values + i / 4 * kBlockValues + 4 * quad_of(kTakesNeighbours, t, half), quad);
      });
    });
  }
};

}  // namespace forerun::gpu
