// Multiplies int8 activations with blocks of integer weights. A lane is a channel. Sums inside a
// scale group are exact integers, and groups are added in order.
#pragma once

#include "kernels/packing.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

constexpr int kQuads = kBlockValues / 4, kPanelVectors = kPanelChannels / kLanes;

// Holds the arithmetic that formats share if their codes have as many bits, and their blocks as
// many groups, with a scale each.
template <int Bits, bool HasMinimum, int Groups>
struct IntegerTile {
  using Codes = typename Dot<Bits>::Codes;

  // Returns how many vectors of channels fit the registers, beside so many rows.
  static constexpr int vectors_for(int rows) {
    const int fitting = Dot<Bits>::kTileSums / rows;
    return lesser(kPanelVectors, fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1);
  }

  // Adds one block of Rows rows, times the vectors [first, first + Vectors) of a panel, to
  // sums[row * Stride + vector]. It calls between(quad) before each quad.
  template <int Rows, int Vectors, int Stride, class Weights, class Between>
  static FORERUN_INLINE void add_block(Weights& weights, int first, const void* const* rows,
                                       int64_t block, F32* sums, Between between) {
    const auto input = [&](int row) FORERUN_ALWAYS -> const Int8Block& {
      return static_cast<const Int8Block*>(rows[row])[block];
    };
    FORERUN_UNROLL
    for (int group = 0; group < Groups; ++group) {
      const auto offset = [&](int row) FORERUN_ALWAYS {
        return I32{} + (HasMinimum ? 0 : input(row).offsets[group]);
      };
      Dot<Bits> dots[Rows][Vectors];
      FORERUN_UNROLL
      for (int step = 0; step < kQuads / Groups; ++step) {
        const int quad = group * kQuads / Groups + step;
        Codes codes[Vectors];
        weights.pace();
        between(quad);
        FORERUN_UNROLL
        for (int v = 0; v < Vectors; ++v) codes[v] = weights.codes(quad, first + v);
        FORERUN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int row = i / Vectors, v = i % Vectors;
          if (step == 0) dots[row][v].start(offset(row));
          dots[row][v].add(step, codes[v], input(row).codes + 4 * quad);
        }
      }
      weights.pace();
      F32 scales[Vectors], minima[Vectors];
      FORERUN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        scales[v] = weights.scale(group, first + v);
        if constexpr (HasMinimum) minima[v] = weights.scale(1, first + v);
      }
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const F32 input_scale = splat(input(row).scale), total = splat(input(row).total);
        FORERUN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const F32 dot = to_float(dots[row][v].finish(offset(row))) * input_scale;
          F32 sum = fma(dot, scales[v], sums[row * Stride + v]);
          if constexpr (HasMinimum) sum = fma(total, minima[v], sum);
          sums[row * Stride + v] = sum;
        }
      }
    }
  }

  // Holds a block of a panel that is unpacked once for many rows.
  struct Unpacked {
    Codes all_codes[kQuads][kPanelVectors];
    F32 scales[HasMinimum ? 2 : Groups][kPanelVectors];

    template <class Packed>
    FORERUN_INLINE void fill(Packed packed) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        scales[0][v] = packed.scale(0, v);
        if constexpr (HasMinimum || Groups > 1) scales[1][v] = packed.scale(1, v);
      }
      FORERUN_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        packed.pace();
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) all_codes[quad][v] = packed.codes(quad, v);
      }
    }
    // Keeps the compiler from loading more of it ahead than there are registers for.
    FORERUN_INLINE void pace() const { asm volatile("" : : "r"(this) : "memory"); }
    FORERUN_INLINE Codes codes(int quad, int vector) const { return all_codes[quad][vector]; }
    FORERUN_INLINE F32 scale(int which, int vector) const { return scales[which][vector]; }
  };

  // A Slice is consecutive unpacked blocks of one panel, few enough to stay in the first cache.
  struct Slice {
    static constexpr int kBlocks = 16;
    Unpacked blocks[kBlocks];
    int begin, count;
  };

  // Adds a slice times Rows rows. Their sums stay in registers all the way through it.
  template <int Rows>
  static FORERUN_INLINE void add_rows(const Slice& slice, const void* const* all_rows, F32* sums,
                                      Prefetcher& shared) {
    Prefetcher ahead = shared;  // A copy can stay in registers.
    constexpr int kVectors = vectors_for(Rows);
    const void* rows[Rows];
    FORERUN_UNROLL
    for (int i = 0; i < Rows; ++i)
      rows[i] = static_cast<const Int8Block*>(all_rows[i]) + slice.begin;
    FORERUN_NO_UNROLL
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      F32 totals[Rows * kVectors];
      const auto place = [&](int i) {
        return sums + i / kVectors * kPanelVectors + first + i % kVectors;
      };
      FORERUN_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) totals[i] = *place(i);
      FORERUN_NO_UNROLL
      for (int64_t block = 0, count = slice.count; block < count; ++block) {
        add_block<Rows, kVectors, kVectors>(slice.blocks[block], first, rows, block, totals,
                                            [&](int) FORERUN_ALWAYS { ahead.advance(); });
      }
      FORERUN_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) *place(i) = totals[i];
    }
    shared = ahead;
  }

  // Adds a slice times a tile, and meanwhile prefetches the `bytes` bytes that come `next`.
  __attribute__((noinline)) static void add_slice(const Slice& slice, const Tile& tile,
                                                  PanelSums& sums, const uint8_t* next,
                                                  int64_t bytes) {
    const int64_t passes =
        divide_up(tile.count, kDotRows) * (kPanelVectors / vectors_for(kDotRows));
    Prefetcher ahead(next, bytes, passes * slice.count * kQuads);
    each_group<kDotRows>(tile.count, [&](int first, auto size) FORERUN_ALWAYS {
      add_rows<size>(slice, tile.rows + first, reinterpret_cast<F32*>(sums[first]), ahead);
    });
  }
};

}  // namespace forerun::FORERUN_ISA
