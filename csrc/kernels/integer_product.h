// Reads block-quantized weights, and multiplies them with int8 activations.
#pragma once

#include "kernels/block_codes.h"
#include "kernels/unit_header.h"

namespace forerun::FORERUN_ISA {

// Holds a codebook, with a zero point added, once for each 16 bytes of a vector.
struct Codebook {
  uint8_t entries[64] = {};
  constexpr Codebook(int index, int zero_point) {
    for (int i = 0; i < 64 && index != kAbsent; ++i)
      entries[i] = uint8_t(kCodebooks[index][i % 16] + zero_point);
  }
};

// Holds the kernels of one block format. The parameters are those of Scheme in
// quantization/blocks.py, and formats.py has the layout.
template <int Bits, int ZeroPoint, int Groups = 1, int Kind = Header::kHalves, int Book = kAbsent,
          int Shift = 0, int IndexBits = 0, int Step = 1, int Span = 1>
struct IntegerProduct {
  static constexpr bool kHasMinimum = ZeroPoint == 0;
  using Scales = UnitHeader<Kind, kHasMinimum, Groups, Shift>;
  static constexpr bool kIsTernary = has_ternary_grid(Book, IndexBits);
  using FromGrid =
      std::conditional_t<kIsTernary, TernaryCodes<IndexBits, Groups>, GridCodes<Bits, IndexBits>>;
  using Codes = std::conditional_t<IndexBits == 0, PackedCodes<Bits, Step - 1>, FromGrid>;
  // Blocks that share a header without factors each have their own scale of activations. So each
  // counts as a unit here, with an equal share of the stored one's bytes.
  static constexpr int kBlocks = Scales::kBlocks;  // of a unit
  static constexpr int kStoredBlocks = Span * kBlocks;
  static constexpr int kStoredBytes =
      Scales::kBytes + unit_lines(Bits, Book, IndexBits, kStoredBlocks) * kLineBytes;
  static constexpr int kUnitBytes = kStoredBytes / Span;
  static constexpr int kCacheLines = divide_up(kUnitBytes / kBlocks, kCacheLine);  // of a block
  static constexpr int kSliceBlocks = Bits > 5 ? 16 : 32;
  static constexpr Codebook kCodebook = {Book, ZeroPoint};
  static constexpr int kValueBits =
      Book == kAbsent ? Bits + Step - 1 : __builtin_ctz(2 * ZeroPoint);
  static constexpr int kDotBits = dot_bits(kValueBits, ZeroPoint);
  static_assert(ZeroPoint <= 16 * Groups || ZeroPoint >= 64,
                "a sum would overflow its pair of int16");
  using Arithmetic = IntegerTile<kDotBits, kHasMinimum, Groups, kBlocks>;

  // Reads a block's codes, and unpacks them on the way.
  struct Block {
    Codes stored;
    const uint8_t* ahead;

    // Has each quad read its lines anew: the compiler would keep more of them than registers hold.
    FORERUN_INLINE void pace() { asm volatile("" : "+r"(stored.lines), "+r"(ahead)); }
    // Prefetches a little before each quad: a burst would fill the core's miss buffers, and stall.
    FORERUN_INLINE void prefetch(int quad, int lines) const {
      prefetch_lines(ahead, quad * lines / kQuads, (quad + 1) * lines / kQuads);
    }
    // Returns the integers that a quad's codes stand for, plus the zero point.
    FORERUN_INLINE U32 values(int quad, int vector) {
      if constexpr (Book == kAbsent) return stored.quad_of(quad, vector);
      return look_up(load<U32>(kCodebook.entries), stored.quad_of(quad, vector));
    }
    FORERUN_INLINE typename Arithmetic::Codes codes(int quad, int vector) {
      return Dot<kDotBits>::prepare(values(quad, vector));
    }
  };

  static constexpr const uint8_t* kNowhere[kBlocks] = {};

  // Reads a unit of a panel as it is stored.
  struct Unit : Scales {
    const uint16_t* grid;
    const uint8_t* const* targets;  // While it reads block i, it prefetches at targets[i] + ahead.
    int64_t ahead;
    int64_t place;  // among the blocks that share its header

    FORERUN_INLINE Unit(const uint8_t* panel, const uint16_t* grid, int64_t index,
                        const uint8_t* const* targets = kNowhere, int64_t ahead = 0)
        : Scales{{}, panel + (index >> __builtin_ctz(Span)) * kStoredBytes},
          grid(grid),
          targets(targets),
          ahead(ahead),
          place(index & (Span - 1)) {}

    FORERUN_INLINE Block block(int64_t index) const {
      return {{this->start + Scales::kBytes, place + index, grid}, targets[index] + ahead};
    }
  };

  // A Pass takes some rows over the units [begin, end) of each panel. At unit i, it
  // prefetches from ahead + i * stride on.
  struct Pass {
    const uint8_t* targets[kStreams * kBlocks];
    int64_t begin, end, ahead, stride;
  };

  // A pass of all rows is bound by memory, and moves from panel to panel at each unit. It
  // `Suspends` a segment for that, unless a unit is one.
  template <int Rows, bool Suspends>
  __attribute__((noinline)) static void add_pass(const PanelGroup& group, const Tile& tile,
                                                 int first_row, const Pass& pass, PanelSums* sums) {
    const Int8Block* rows[Rows];
    FORERUN_UNROLL
    for (int i = 0; i < Rows; ++i)
      rows[i] = static_cast<const Int8Block*>(tile.rows[first_row + i]);
    const int64_t ahead = pass.ahead, stride = pass.stride;
    // Where the rows take a panel's vectors in several turns, each turn prefetches its share.
    constexpr int kLines = divide_up(kCacheLines * Arithmetic::vectors_for(Rows), kPanelVectors);
    const auto units_of = [&](int i) FORERUN_ALWAYS {
      return [&, i, panel = group.panels[i]](int64_t index, int vector) FORERUN_ALWAYS {
        const int64_t share = vector * (stride / (kBlocks * kPanelVectors));
        return Unit(panel, group.grid, index, pass.targets + i * kBlocks,
                    ahead + index * stride + share);
      };
    };
    const auto prefetch = [](const Block& block, int quad)
                              FORERUN_ALWAYS { block.prefetch(quad, kLines); };
    if constexpr (Suspends) {
      for (int64_t first = pass.begin; first < pass.end; first += kUnitBlocks) {
        for (int64_t index = first; index < lesser(first + kUnitBlocks, pass.end); ++index) {
          for (int i = 0; i < group.count; ++i) {
            Arithmetic::template add_units<Rows>(units_of(i), index, index + 1, rows, sums[i][0],
                                                 prefetch, kResumeSegment, kSuspendSegment);
          }
        }
        for (int i = 0; i < group.count; ++i) close_suspended<Rows>(sums[i]);
      }
    } else {
      const int64_t visit = tile.count > kDotRows ? pass.end - pass.begin : 1;
      for (int64_t begin = pass.begin; begin < pass.end; begin += visit) {
        for (int i = 0; i < group.count; ++i) {
          Arithmetic::template add_segments<Rows>(units_of(i), begin, begin + visit, rows,
                                                  sums[i][first_row], prefetch);
        }
      }
    }
  }

  // Unpacks each weight as it is needed. Each group of rows makes a pass over a slice that stays in
  // the first cache, and prefetches its share of the next.
  static void multiply_directly(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    const int64_t units = divide_up(group.blocks, kBlocks),
                  passes = divide_up(tile.count, kDotRows);
    const int64_t slice = passes == 1 ? units : kSliceBlocks / kBlocks;
    Pass pass;
    pass.stride = kUnitBytes / passes;
    // Prefetches take turns among the panels at each block, which keeps all streams going.
    for (int i = 0; i < group.count * kBlocks; ++i) {
      pass.targets[i] = group.panels[i % group.count] + i / group.count * (pass.stride / kBlocks);
    }
    const int64_t distance = passes == 1
                                 ? prefetch_distance(tile.count) + kUnitBytes * (kBlocks > 1)
                                 : slice * kUnitBytes;
    for (pass.begin = 0; pass.begin < units; pass.begin += slice) {
      pass.end = lesser(pass.begin + slice, units);
      pass.ahead = pass.begin * (kUnitBytes - pass.stride) + distance;
      each_group<kDotRows>(tile.count, [&](int first, auto rows) {
        (passes == 1 ? add_pass<rows, kBlocks == 1> : add_pass<rows, false>)(group, tile, first,
                                                                             pass, sums);
        pass.ahead += slice * pass.stride;
      });
    }
  }

  // Unpacks each weight once for all rows.
  static void multiply_unpacked(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    typename Arithmetic::Slice slice;
    const int units = int(divide_up(group.blocks, kBlocks));
    for (slice.begin = 0; slice.begin < units; slice.begin += slice.kUnits) {
      slice.count = lesser(slice.kUnits, units - slice.begin);
      for (int i = 0; i < group.count; ++i) {
        for (int unit = 0; unit < slice.count; ++unit) {
          slice.units[unit].fill(Unit(group.panels[i], group.grid, slice.begin + unit));
        }
        const uint8_t* next = group.panels[i] + int64_t(slice.begin + slice.count) * kUnitBytes;
        Arithmetic::add_slice(slice, tile, sums[i], next, slice.kUnits * kUnitBytes);
      }
    }
  }

  static void multiply(const PanelGroup& group, const Tile& tile, PanelSums* sums) {
    constexpr int kDirectRows = IndexBits > 0 ? kDotRows : Dot<kDotBits>::kDirectRows;
    if constexpr (kDirectRows < kTileRows) {
      if (tile.count > kDirectRows) return multiply_unpacked(group, tile, sums);
    }
    multiply_directly(group, tile, sums);
  }

  static void decode(const Weight& weight, int channel, float* values) {
    const int vector = channel % kPanelChannels / kLanes, lane = channel % kLanes;
    for (int index = 0; index < weight.blocks(); ++index) {
      const Unit unit(weight.panel_of(channel), weight.grid, index / kBlocks);
      Block block = unit.block(index % kBlocks);
      for (int quad = 0; quad < kQuads; ++quad) {
        const int group = index % kBlocks * Groups + quad * Groups / kQuads;
        const auto scale = [&](bool is_minimum) {
          if constexpr (kBlocks == 1) return unit.scale(group + is_minimum, vector)[lane];
          return unit.scale(is_minimum, vector)[lane] *
                 float(unit.factor(group, vector, is_minimum)[lane]);
        };
        const uint32_t codes = block.values(quad, vector)[lane];
        for (int k = 0; k < 4; ++k, ++values) {
          *values = scale(false) * float(int(codes >> 8 * k & 255) - ZeroPoint);
          if constexpr (kHasMinimum) *values += scale(true);
        }
      }
    }
  }

  static Format format(const char* name) {
    const int64_t encoding = kBlocks > 1 ? Encoding::kPackedUnits : Encoding::kPackedInt8;
    // With 8 bits, a visit to a run reads twice as much.
    const int runs = reads_one_run() ? 1 : Bits == 8 ? greater(2, kRuns / 2) : kRuns;
    const int64_t grid_size = kIsTernary ? 2 * kTernaryEntries : IndexBits ? 1 << IndexBits : 0;
    return {name,      encoding, ZeroPoint, kStoredBlocks, kStoredBytes,
            grid_size, runs,     multiply,  decode};
  }
};

}  // namespace forerun::FORERUN_ISA
