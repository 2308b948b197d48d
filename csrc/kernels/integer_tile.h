// Multiplies int8 activations with blocks of integer weights. A lane is a channel. Sums that share
// a scale are exact integers, and are then added in order.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

constexpr int kQuads = kBlockValues / 4, kPanelVectors = kPanelChannels / kLanes;

// Holds the arithmetic that formats share if their values have as many bits, their blocks as many
// groups, and their units as many blocks.
//
// It reads weights through a unit, which is packed as in a panel, or Unpacked:
//
//   block(index).codes(quad, vector)
//   scale(which, vector)       a group's scale or, past those, the minimum. Several blocks have
//   one. factor(group, vector)      what a group of several blocks multiplies that scale with
//   minima(pair, vector)       the same for the minimum, as the int16 pair of two groups
template <int Bits, bool HasMinimum, int Groups, int UnitBlocks>
struct IntegerTile {
  using Codes = typename Dot<Bits>::Codes;
  static constexpr int kScales = UnitBlocks > 1 ? 1 : Groups, kUnitGroups = UnitBlocks * Groups;

  // Returns how many vectors of channels fit the registers, beside so many rows.
  static constexpr int vectors_for(int rows) {
    const int fitting = Dot<Bits>::kTileSums / rows;
    return lesser(kPanelVectors, fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1);
  }

  // Calls take(row, vector, the exact sum) for one group of a block, and between(quad) on the way.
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
      take(i / Vectors, i % Vectors, dots.finish(i / Vectors, i % Vectors, offset(i / Vectors)));
    }
  }

  // Adds one unit of Rows rows, times the vectors [first, first + Vectors) of a panel, to
  // sums[row * Stride + vector]. It calls between(block, quad) before each quad.
  template <int Rows, int Vectors, int Stride, class Unit, class Between>
  static FORERUN_INLINE void add_unit(const Unit& unit, int first, const void* const* rows,
                                      int64_t index, F32* sums, Between between) {
    const auto input = [&](int row, int64_t block) FORERUN_ALWAYS -> const Int8Block& {
      return static_cast<const Int8Block*>(rows[row])[index * UnitBlocks + block];
    };
    const auto dot = [&](int64_t block, int group, auto take) FORERUN_ALWAYS {
      auto&& weights = unit.block(block);
      dot_group<Rows, Vectors>(
          weights, first, group, [&](int row) FORERUN_ALWAYS -> auto& { return input(row, block); },
          [&](int quad) FORERUN_ALWAYS { between(weights, quad); }, take);
    };
    const auto add = [&](int row, int v, I32 total, int which) FORERUN_ALWAYS {
      F32& sum = sums[row * Stride + v];
      sum = fma(to_float(total) * input(row, 0).scale, unit.scale(which, first + v), sum);
    };

    if constexpr (UnitBlocks == 1) {
      FORERUN_UNROLL
      for (int group = 0; group < Groups; ++group) {
        dot(0, group, [&](int row, int v, I32 total) FORERUN_ALWAYS {
          add(row, v, total, group);
          if constexpr (!HasMinimum) return;
          F32& sum = sums[row * Stride + v];
          sum = fma(splat(input(row, 0).sums.total), unit.scale(kScales, first + v), sum);
        });
      }
    } else {
      I32 totals[Rows][Vectors] = {};
      const auto settle = [&](int which) FORERUN_ALWAYS {
        FORERUN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          add(i / Vectors, i % Vectors, totals[i / Vectors][i % Vectors], which);
          totals[i / Vectors][i % Vectors] = I32{};
        }
      };
      FORERUN_NO_UNROLL
      for (int64_t block = 0; block < UnitBlocks; ++block) {
        FORERUN_UNROLL
        for (int group = 0; group < Groups; ++group) {
          dot(block, group, [&](int row, int v, I32 total) FORERUN_ALWAYS {
            totals[row][v] += total * unit.factor(block * Groups + group, first + v);
          });
        }
      }
      settle(0);
      if constexpr (!HasMinimum) return;
      FORERUN_NO_UNROLL
      for (int64_t pair = 0; pair < kUnitGroups / 2; ++pair) {
        FORERUN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const Int8Block::Sums& own = input(i / Vectors, 2 * pair / Groups).sums;
          totals[i / Vectors][i % Vectors] +=
              dot_pairs(unit.minima(pair, first + i % Vectors),
                        I32{} + (Groups == 1 ? own.pair_of_blocks : own.pair_of_halves));
        }
      }
      settle(1);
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
        for (int i = 0; i < kFactors; ++i) header[kFloats + i][v] = packed.factor(i, v);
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
    FORERUN_INLINE I32 factor(int64_t group, int v) const { return header[kFloats + group][v]; }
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

  // Adds a slice times Rows rows. Their sums stay in registers all the way through it, unless a
  // unit's integer sums need those.
  template <int Rows>
  static FORERUN_INLINE void add_rows(const Slice& slice, const void* const* all_rows, F32* sums,
                                      Prefetcher& shared) {
    Prefetcher ahead = shared;  // A copy can stay in registers.
    constexpr int kVectors = vectors_for(Rows);
    const void* rows[Rows];
    FORERUN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      rows[i] = static_cast<const Int8Block*>(all_rows[i]) + slice.begin * UnitBlocks;
    }
    FORERUN_NO_UNROLL
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      const auto add_to = [&](F32* target, auto stride) FORERUN_ALWAYS {
        FORERUN_NO_UNROLL
        for (int64_t unit = 0, count = slice.count; unit < count; ++unit) {
          add_unit<Rows, kVectors, stride>(slice.units[unit], first, rows, unit, target,
                                           [&](auto&, int) FORERUN_ALWAYS { ahead.advance(); });
        }
      };
      if constexpr (UnitBlocks > 1) {
        add_to(sums + first, std::integral_constant<int, kPanelVectors>{});
      } else {
        F32 totals[Rows * kVectors];
        const auto place = [&](int i) {
          return sums + i / kVectors * kPanelVectors + first + i % kVectors;
        };
        FORERUN_UNROLL
        for (int i = 0; i < Rows * kVectors; ++i) totals[i] = *place(i);
        add_to(totals, std::integral_constant<int, kVectors>{});
        FORERUN_UNROLL
        for (int i = 0; i < Rows * kVectors; ++i) *place(i) = totals[i];
      }
    }
    shared = ahead;
  }

  // Adds a slice times a tile, and meanwhile prefetches the `bytes` bytes that come `next`.
  __attribute__((noinline)) static void add_slice(const Slice& slice, const Tile& tile,
                                                  PanelSums& sums, const uint8_t* next,
                                                  int64_t bytes) {
    const int64_t passes =
        divide_up(tile.count, kDotRows) * (kPanelVectors / vectors_for(kDotRows));
    Prefetcher ahead(next, bytes, passes * slice.count * UnitBlocks * kQuads);
    each_group<kDotRows>(tile.count, [&](int first, auto size) FORERUN_ALWAYS {
      add_rows<size>(slice, tile.rows + first, reinterpret_cast<F32*>(sums[first]), ahead);
    });
  }
};

}  // namespace forerun::FORERUN_ISA
