// Multiplies int8 activations with blocks of integer weights. A lane is a channel. Sums that share
// a scale are exact integers, and those of a segment are then added in order.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"
#include "kernels/segments.h"
#include "kernels/unit_layout.h"

namespace forerun::FORERUN_ISA {

constexpr int kPanelVectors = kPanelChannels / kLanes;

// Holds the arithmetic that formats share if their values have as many bits, their blocks as many
// groups, and their units as many blocks.
//
// It reads weights through a unit, which is packed as in a panel, or Unpacked. That has:
//
//   block(index).codes(quad, vector)
//   scale(which, vector)       a group's scale or, past those, the minimum; with factors, the
//   unit's multiplier(group, vector)  the group's factor of the unit's scale, as the layer's Dot
//   takes it minima(pair, vector)       the same for the minimum, as the int16 pair of two groups
template <int Bits, bool HasMinimum, int Groups, int UnitBlocks>
struct IntegerTile {
  using Codes = typename Dot<Bits>::Codes;
  static constexpr int kSegmentUnits = kUnitBlocks / UnitBlocks;
  static constexpr int kScales = UnitBlocks > 1 ? 1 : Groups, kUnitGroups = UnitBlocks * Groups;
  // Pairs that meet factors need totals beside them, which leaves registers for fewer rows.
  static constexpr int kSliceRows = kSumsPairs && UnitBlocks > 1 && Bits < 8 ? 4 : kDotRows;

  // Returns how many vectors of channels fit the registers, beside so many rows.
  static constexpr int vectors_for(int rows) {
    const int fitting = Dot<Bits>::kTileSums / rows;
    return lesser(kPanelVectors, fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1);
  }

  // Sums a group of a block, with between(quad) on the way. It ends in take(row, vector, the
  // DotTile, the offset) for each sum.
  template <int Rows, int Vectors, class Block, class Input, class Between, class Take>
  static FORERUN_INLINE void dot_group(Block& block, int first, int group, Input input,
                                       Between between, Take take) {
    const auto offset = [&](int row) FORERUN_ALWAYS {
      const Int8Block::Offsets& offsets = input(row).offsets;
      return I32{} + (HasMinimum ? 0 : Groups == 1 ? offsets.whole : offsets.halves[group]);
    };
    DotTile<Bits, Rows, Vectors> dots;
    FORERUN_UNROLL
    for (int step = 0; step < kQuads / Groups; ++step) {
      const int quad = group * kQuads / Groups + step;
      Codes codes[Vectors];
      block.pace();
      between(quad);
      FORERUN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = block.codes(quad, first + v);
      dots.add(
          step, codes, [&](int row) FORERUN_ALWAYS { return input(row).codes + 4 * quad; }, offset);
    }
    block.pace();
    FORERUN_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      take(i / Vectors, i % Vectors, dots, offset(i / Vectors));
    }
  }

  // Adds one unit of Rows rows, times the vectors [first, first + Vectors) of a panel, to
  // sums[row][vector]. It calls between(block, quad) before each quad.
  template <int Rows, int Vectors, class Unit, class Between>
  static FORERUN_INLINE void add_unit(const Unit& unit, int first, const Int8Block* const* rows,
                                      int64_t index, F32 (&sums)[Rows][Vectors], Between between) {
    const auto input = [&](int row, int64_t block) FORERUN_ALWAYS -> const Int8Block& {
      return rows[row][index * UnitBlocks + block];
    };
    const auto each_sum = [](auto body) FORERUN_ALWAYS {
      FORERUN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) body(i / Vectors, i % Vectors);
    };
    const auto dot = [&](int64_t block, int group, auto take) FORERUN_ALWAYS {
      auto&& weights = unit.block(block);
      dot_group<Rows, Vectors>(
          weights, first, group, [&](int row) FORERUN_ALWAYS -> auto& { return input(row, block); },
          [&](int quad) FORERUN_ALWAYS { between(weights, quad); }, take);
    };
    // Adds value(row, vector) times one of the weights' scales.
    const auto add = [&](int which, auto value) FORERUN_ALWAYS {
      F32 scales[Vectors];
      FORERUN_UNROLL
      for (int v = 0; v < Vectors; ++v) scales[v] = unit.scale(which, first + v);
      each_sum([&](int row, int v)
                   FORERUN_ALWAYS { sums[row][v] = fma(value(row, v), scales[v], sums[row][v]); });
    };
    I32 totals[Rows][Vectors] = {};
    const auto scaled_total = [&](int row, int v) FORERUN_ALWAYS {
      return to_float(totals[row][v]) * input(row, 0).scale;
    };

    if constexpr (UnitBlocks == 1) {
      FORERUN_UNROLL
      for (int group = 0; group < Groups; ++group) {
        dot(0, group, [&](int row, int v, const auto& tile, I32 offset) FORERUN_ALWAYS {
          totals[row][v] = tile.finish(row, v, offset);
        });
        add(group, scaled_total);
      }
      if constexpr (!HasMinimum) return;
      add(kScales, [&](int row, int) FORERUN_ALWAYS { return splat(input(row, 0).sums.total); });
    } else {
      FORERUN_NO_UNROLL
      for (int64_t block = 0; block < UnitBlocks; ++block) {
        FORERUN_UNROLL
        for (int group = 0; group < Groups; ++group) {
          I32 factors[Vectors];
          dot(block, group, [&](int row, int v, const auto& tile, I32 offset) FORERUN_ALWAYS {
            if (row == 0) factors[v] = unit.multiplier(block * Groups + group, first + v);
            I32& total = totals[row][v];
            if constexpr (kSumsPairs) {
              total = tile.dots[row][v].add_to(total, factors[v]);
            } else {
              total = add_product(total, tile.finish(row, v, offset), factors[v]);
            }
          });
        }
      }
      asm volatile("" ::: "memory");  // Scales that were loaded sooner would push out the totals.
      add(0, scaled_total);
      if constexpr (!HasMinimum) return;
      each_sum([&](int row, int v) FORERUN_ALWAYS { totals[row][v] = I32{}; });
      FORERUN_UNROLL
      for (int pair = 0; pair < kUnitGroups / 2; ++pair) {
        asm volatile("" ::: "memory");
        each_sum([&](int row, int v) FORERUN_ALWAYS {
          const Int8Block::Sums& own = input(row, 2 * pair / Groups).sums;
          const I32 pairs = I32{} + (Groups == 1 ? own.pair_of_blocks : own.pair_of_halves);
          totals[row][v] = dot_pairs(totals[row][v], unit.minima(pair, first + v), pairs);
        });
      }
      add(1, scaled_total);
    }
  }

  // Takes the sums of Rows rows through the units [begin, end) of a panel, in registers. For each
  // sum and its place in `totals`, it calls `before` first and `after` last.
  template <int Rows, class UnitAt, class Between, class Before, class After>
  static FORERUN_INLINE void add_units(UnitAt unit_at, int64_t begin, int64_t end,
                                       const Int8Block* const* rows, float* totals, Between between,
                                       Before before, After after) {
    constexpr int kVectors = vectors_for(Rows);
    FORERUN_NO_UNROLL
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      F32 sums[Rows][kVectors];
      each_sum_of(sums, totals + first * kLanes, before);
      FORERUN_NO_UNROLL
      for (int64_t index = begin; index < end; ++index) {
        add_unit(unit_at(index, first), first, rows, index, sums, between);
      }
      each_sum_of(sums, totals + first * kLanes, after);
    }
  }

  // Adds units that are whole segments, but perhaps for the panel's last.
  template <int Rows, class UnitAt, class Between>
  static FORERUN_INLINE void add_segments(UnitAt unit_at, int64_t begin, int64_t end,
                                          const Int8Block* const* rows, float* totals,
                                          Between between) {
    FORERUN_NO_UNROLL
    for (; begin < end; begin += kSegmentUnits) {
      add_units<Rows>(unit_at, begin,
                      kSegmentUnits == 1 ? begin + 1 : lesser(begin + kSegmentUnits, end), rows,
                      totals, between, kOpenSegment, kCloseSegment);
    }
  }

  // Holds a unit of a panel that is unpacked once for many rows.
  struct Unpacked {
    struct Block {
      Codes all_codes[kQuads][kPanelVectors];

      // Keeps the compiler from loading more of it ahead than there are registers for.
      FORERUN_INLINE void pace() const { asm volatile("" : : "r"(this) : "memory"); }
      FORERUN_INLINE Codes codes(int quad, int vector) const { return all_codes[quad][vector]; }
    };
    static constexpr int kFactors = UnitBlocks > 1 ? kUnitGroups : 0;
    static constexpr int kPairs = HasMinimum ? kFactors / 2 : 0, kFloats = kScales + HasMinimum;
    Block blocks[UnitBlocks];
    I32 header[kFloats + kFactors + kPairs][kPanelVectors];

    template <class Packed>
    FORERUN_INLINE void fill(const Packed& packed) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        for (int i = 0; i < kFloats; ++i) header[i][v] = (I32)packed.scale(i, v);
        for (int i = 0; i < kFactors; ++i) header[kFloats + i][v] = packed.multiplier(i, v);
        for (int i = 0; i < kPairs; ++i) header[kFloats + kFactors + i][v] = packed.minima(i, v);
      }
      FORERUN_NO_UNROLL
      for (int index = 0; index < UnitBlocks; ++index) {
        auto block = packed.block(index);
        FORERUN_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          block.pace();
          FORERUN_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            blocks[index].all_codes[quad][v] = block.codes(quad, v);
          }
        }
      }
    }
    FORERUN_INLINE const Block& block(int64_t index) const { return blocks[index]; }
    FORERUN_INLINE F32 scale(int which, int v) const { return (F32)header[which][v]; }
    FORERUN_INLINE I32 multiplier(int64_t group, int v) const { return header[kFloats + group][v]; }
    FORERUN_INLINE I32 minima(int64_t pair, int v) const {
      return header[kFloats + kFactors + pair][v];
    }
  };

  // A Slice is consecutive unpacked units of one panel, few enough to stay in the first cache.
  struct Slice {
    static constexpr int kUnits = 16 / UnitBlocks;
    Unpacked units[kUnits];
    int begin, count;
  };

  // Adds a slice times a tile, and meanwhile prefetches the `bytes` bytes that come `next`.
  __attribute__((noinline)) static void add_slice(const Slice& slice, const Tile& tile,
                                                  PanelSums& sums, const uint8_t* next,
                                                  int64_t bytes) {
    const int64_t passes =
        divide_up(tile.count, kSliceRows) * (kPanelVectors / vectors_for(kSliceRows));
    // Narrower vectors make more passes, so each prefetches less often.
    Prefetcher ahead(next, bytes, passes * slice.count * UnitBlocks * kQuads / kPanelVectors);
    each_group<kSliceRows>(tile.count, [&](int first, auto size) FORERUN_ALWAYS {
      Prefetcher own = ahead;  // A copy can stay in registers.
      const Int8Block* rows[size];
      FORERUN_UNROLL
      for (int i = 0; i < size.value; ++i) {
        rows[i] = static_cast<const Int8Block*>(tile.rows[first + i]) + slice.begin * UnitBlocks;
      }
      add_segments<size>([&](int64_t i, int) FORERUN_ALWAYS -> auto& { return slice.units[i]; }, 0,
                         slice.count, rows, sums[first],
                         [&](auto&, int quad) FORERUN_ALWAYS {
                           if (quad % kPanelVectors == 0) own.advance();
                         });
      ahead = own;
    });
  }
};

}  // namespace forerun::FORERUN_ISA
