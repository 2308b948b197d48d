// CHOOSE_BLOCKS lists the blocks of positions that a row of sparse attention is to see.
//
// A block's score is the sum over the heads, in order, of relu(query . key). Ties go to the lowest
// block. A row that may see all of its blocks gets zeros, which kernels/chosen_blocks.h never
// reads.
#pragma once

#include "kernels/chosen_blocks.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA::ops {

struct ChooseBlocks : Rowwise<ChooseBlocks> {
  static void validate(const Operands& is, const Instruction& op) {
    const KvCache& cache = is.cache(op.cache, true);
    const Buffer &queries = is.plain(op.input), &ids = is.plain(op.output);
    is.that(cache.head_dim % kLogicalLanes == 0 && queries.width % cache.head_dim == 0 &&
                !cache.window && ids.width <= kMaxChosen && ids.selected == queries.selected,
            "the choice of blocks does not fit its cache");
  }

  // Holds the best blocks so far and some later ones, in order. So the room for them is bounded.
  struct Candidates {
    static constexpr int kRoom = 2 * kMaxChosen;
    int32_t scores[kRoom], ids[kRoom];  // The bits of a score, which is never negative, sort as it.
    int count = 0;

    int at_least(int32_t score) const {
      int found = 0;
      for (int i = 0; i < count; ++i) found += scores[i] >= score;
      return found;
    }

    void keep_best(int wanted) {
      int32_t least = 0;
      for (int32_t bit = 1 << 30; bit; bit >>= 1)
        least |= at_least(least | bit) >= wanted ? bit : 0;
      int kept = 0, ties = wanted - at_least(least + 1);
      for (int i = 0; i < count; ++i) {
        scores[kept] = scores[i], ids[kept] = ids[i];
        kept += scores[i] > least || (scores[i] == least && ties-- > 0);
      }
      count = kept;
    }
  };

  // Scores several keys at once, since one ordered_sum alone would wait for its own additions.
  static constexpr int kKeys = 4;
  static void score(const float* queries, int width, const float* const* keys, int dim,
                    float* scores) {
    for (const float* query = queries; query < queries + width; query += dim) {
      F32 parts[kKeys][kLogicalParts] = {};
      for (int index = 0; index < dim; index += kLogicalLanes) {
        FORERUN_UNROLL
        for (int i = 0; i < kKeys * kLogicalParts; ++i) {
          const int key = i % kKeys, part = i / kKeys, at = index + part * kLanes;
          parts[key][part] += load(query + at) * load(keys[key] + at);
        }
      }
      FORERUN_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const float dot = fold_lanes(parts[key]);
        scores[key] += dot > 0 ? dot : 0;
      }
    }
  }

  static void run_row(const Frame& frame, const Instruction& op, int row) {
    constexpr int kAhead = 8;
    const KvCache& cache = frame.caches[op.cache];
    const Row& place = frame.place_of(op.input, row);
    const int64_t* table = place.slabs[cache.group];
    const int wanted = int(frame.buffers[op.output].width), dim = int(cache.head_dim);
    const WholeBlocks whole(place, int(cache.pooling));
    float* output = frame.row_of(op.output, row);
    if (whole.end - whole.begin <= wanted) return fill_each(output, wanted, [](int) { return 0; });
    Candidates best;
    const auto key_of = [&](int block) {
      return cache.pooled_key(table, lesser(block, whole.end - 1));
    };
    for (int first = whole.begin; first < whole.end; first += kKeys) {
      const float* keys[kKeys];
      float scores[kKeys] = {};
      for (int i = 0; i < kKeys; ++i) {
        keys[i] = key_of(first + i);
        prefetch_bytes(key_of(first + i + kAhead), dim * sizeof(float));
      }
      score(frame.row_of(op.input, row), int(frame.buffers[op.input].width), keys, dim, scores);
      for (int block = first; block < lesser(first + kKeys, whole.end); ++block) {
        best.scores[best.count] = bit_cast<int32_t>(scores[block - first]);
        best.ids[best.count++] = block;
        if (best.count == Candidates::kRoom || block + 1 == whole.end) best.keep_best(wanted);
      }
    }
    fill_each(output, wanted, [&](int i) { return float(best.ids[i]); });
  }
};

}  // namespace forerun::FORERUN_ISA::ops
