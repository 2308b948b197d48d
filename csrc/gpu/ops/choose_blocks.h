// CHOOSE_BLOCKS lists a row's best blocks, as ops/choose_blocks.h describes. A thread scores each,
// and the first warp keeps the best.
#pragma once

#include "gpu/command.h"
#include "kernels/chosen_blocks.h"

namespace forerun::gpu::ops {

struct ChooseBlocks {
  static constexpr int kRoom = kWorkBytes / (2 * sizeof(int32_t)) / kThreads * kThreads;
  static_assert(kRoom > kMaxChosen);

  // Returns the bits of a score, which is never negative, so they sort as it does.
  static FORERUN_INLINE int32_t score_of(const float* queries, int width, const float* key,
                                         int dim) {
    using Lanes = Array<float, kLogicalLanes>;
    float score = 0;
    FORERUN_NO_UNROLL
    for (const float* query = queries; query < queries + width; query += dim) {
      Lanes sums = {};
      FORERUN_NO_UNROLL
      for (int i = 0; i < dim; i += kLogicalLanes) {
        const Lanes own = load<Lanes>(query + i), other = load<Lanes>(key + i);
        unrolled<kLogicalLanes>([&](int lane) { sums[lane] += own[lane] * other[lane]; });
      }
      unrolled<4>([&](int round) {
        const int half = kLogicalLanes / 2 >> round;
        unrolled<kLogicalLanes / 2>([&](int i) {
          if (i < half) sums[i] += sums[i + half];
        });
      });
      score += sums[0] > 0 ? sums[0] : 0;
    }
    return bit_cast<int32_t>(score);
  }

  // Moves the best of `count` candidates to the front, in their order.
  static FORERUN_INLINE void keep_best(int32_t* scores, int32_t* ids, int count, int wanted) {
    const auto at_least = [&](int32_t score) {
      int found = 0;
      for (int i = lane_index(); i < count; i += kWarpLanes) found += scores[i] >= score;
      return sum_over<kWarpLanes>(found);
    };
    int32_t least = 0;
    FORERUN_NO_UNROLL
    for (int32_t bit = 1 << 30; bit; bit >>= 1) least |= at_least(least | bit) >= wanted ? bit : 0;
    const int ties = wanted - at_least(least + 1);
    // The two halves of a tally count the better candidates, and the tied ones.
    FORERUN_NO_UNROLL
    for (int first = 0, tally = 0; first < count; first += kWarpLanes) {
      const int i = first + lane_index();
      const int32_t score = i < count ? scores[i] : -1, id = i < count ? ids[i] : 0;
      int all = (score > least) + (score == least) * 65536, before = tally;
      for (int half = 1; half < kWarpLanes; half *= 2) {
        const int other = exchange(all, half);
        before += lane_index() & half ? other : 0, all += other;
      }
      tally += all;
      sync_warp();
      if (score < least || (score == least && before / 65536 >= ties)) continue;
      const int place = before % 65536 + lesser(before / 65536, ties);
      scores[place] = score, ids[place] = id;
    }
  }

  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const KvCache& cache = frame.caches[op.cache];
    const Row& place = frame.place_of(op.input, row);
    const int wanted = int(frame.buffers[op.output].width);
    const WholeBlocks whole(place, int(cache.pooling));
    float* output = frame.row_of(op.output, row);
    if (whole.end - whole.begin <= wanted)
      return fill_each(output, wanted, [](int) { return 0.f; });
    int32_t *scores = reinterpret_cast<int32_t*>(work_area()), *ids = scores + kRoom;
    FORERUN_NO_UNROLL
    for (int first = whole.begin, kept = 0; first < whole.end; kept = wanted) {
      const int count = lesser(kRoom - kept, whole.end - first);
      each_index(count, [&](int i) {
        scores[kept + i] =
            score_of(frame.row_of(op.input, row), int(frame.buffers[op.input].width),
                     cache.pooled_key(place.slabs[cache.group], first + i), int(cache.head_dim));
        ids[kept + i] = first + i;
      });
      sync_block();
      if (warp_index() == 0) keep_best(scores, ids, kept + count, wanted);
      sync_block();
      first += count;
    }
    fill_each(output, wanted, [&](int i) { return float(ids[i]); });
  }
};

}  // namespace forerun::gpu::ops
