// Computes the attention of a few queries over one chunk of a KV head, in the order of
// kernels/attention_tile.h. A thread has `Own` queries, and a pair of positions or of features.
#pragma once

#include "gpu/kv_slabs.h"
#include "kernels/chosen_blocks.h"

namespace forerun::gpu {

constexpr int kChunkSlabs = kChunkPositions / kSlabPositions;

// A Range is the positions [begin, end), counted from the start of a chunk or of a sequence.
struct Range {
  int begin, end;

  FORERUN_INLINE bool empty() const { return begin >= end; }
  FORERUN_INLINE bool has(int position) const { return position >= begin && position < end; }
  FORERUN_INLINE int first_chunk() const { return begin / kChunkPositions; }
  FORERUN_INLINE int end_chunk() const { return int(divide_up(end, kChunkPositions)); }
  FORERUN_INLINE Range in_chunk(int chunk) const {
    const int origin = chunk * kChunkPositions;
    return {greater(begin - origin, 0), lesser(end - origin, kChunkPositions)};
  }
};

struct Query {
  int row, head;
  Range visible;      // in the sequence
  float peak, mass;   // over the chunks that have been merged
  float kept, added;  // what the last merge multiplies the sum so far with, and the chunk's
};
static_assert(sizeof(Query) <= kQueryBytes);

// Says where the positions lie that some queries of one KV head see.
struct SeenSlabs {
  const KvCache& cache;
  const int64_t* table;
  int kv_head;
  ChosenBlocks chosen;

  FORERUN_INLINE bool is_sparse() const { return has_op(Opcode::kChooseBlocks) && chosen; }
  FORERUN_INLINE bool is_latent() const { return kHasLatentCache && cache.latent_dim; }
  // Returns where the keys of a pair of positions lie.
  FORERUN_INLINE Slot pair_at(int index) const {
    const int position = is_sparse() ? chosen.position_of(index) & -2 : index;
    return {cache.slab(table[position / kSlabPositions], kv_head), position % kSlabPositions};
  }
};

// A tile lies in the work area. Its queries are in order of position, and the last one is repeated
// up to a multiple of `Own`.
template <class Slab, int Own>
struct AttentionTile {
  const int count, dim;
  const uint8_t** const slabs;  // of the chunk, where its values begin, unless they are scattered
  Query* const queries;
  float *const weights, *const features;  // [query][position] and [query][feature]

  FORERUN_INLINE AttentionTile(int size, int padded_dim)
      : count(size),
        dim(padded_dim),
        slabs(reinterpret_cast<const uint8_t**>(work_area())),
        queries(reinterpret_cast<Query*>(work_area() + kSlabListBytes)),
        weights(work_floats() + (kSlabListBytes + padded() * kQueryBytes) / sizeof(float)),
        features(weights + padded() * kChunkPositions) {
    static_assert(kChunkSlabs * sizeof *slabs <= kSlabListBytes);
  }

  FORERUN_INLINE int padded() const { return int(round_up(count, Own)); }

  // Adds each pair of a run times factors[query * stride + its place], where is_seen(query, place).
  template <class IsSeen>
  static FORERUN_INLINE void add_run(const Run& run, const float* factors, int stride,
                                     float (&sums)[Own][2], IsSeen is_seen) {
    unrolled<kRun / 4 * Own>([&](int i) {
      const int first = i / Own * 4, q = i % Own;
      const auto four = load<Array<float, 4>>(factors + q * stride + first);
      unrolled<8>([&](int k) {
        const float sum = fma(run[first + k / 2][k % 2], four[k / 2], sums[q][k % 2]);
        sums[q][k % 2] = is_seen(q, first + k / 2) ? sum : sums[q][k % 2];
      });
    });
  }

  // Calls use(i, run) for the runs [begin, end), while read(i + 1) is on its way.
  template <class Read, class Use>
  static FORERUN_INLINE void each_run(int begin, int end, Read read, Use use) {
    auto stored = read(begin);
    FORERUN_NO_UNROLL
    for (int i = begin; i < end; ++i) {
      Run run;
      stored.widen(run);
      stored = read(lesser(i + 1, end - 1));
      use(i, run);
    }
  }

  // Computes the scores. Slots that were never written give garbage, which softmax() masks out.
  FORERUN_INLINE void score(const SeenSlabs& seen, int chunk) const {
    constexpr int kPairs = kChunkPositions / 2, kSlabPairs = kSlabPositions / 2;
    const Range all =
        Range{queries[0].visible.begin, queries[count - 1].visible.end}.in_chunk(chunk);
    const int part_bytes = int(seen.cache.part_bytes()), slab_bytes = int(seen.cache.slab_bytes());
    each_index(padded() / Own * kPairs, [&](int item) {
      const int query = item / kPairs * Own, position = item % kPairs * 2;
      const int slab = position / kSlabPositions, slot = position % kSlabPositions;
      if (slab < all.begin / kSlabPositions || slab * kSlabPositions >= all.end) return;
      const Slot place = seen.pair_at(chunk * kChunkPositions + position);
      const uint8_t* keys = place.part;
      if (query == 0 && !seen.is_sparse()) {
        if (slot == 0) slabs[slab] = keys + slab_bytes - part_bytes;
        for (int at = slot / 2 * 128; at < slab_bytes; at += kSlabPairs * 128) prefetch(keys + at);
      }
      float sums[Own][2] = {};
      each_run(
          0, dim / kRun, [&](int i) { return Slab::keys(keys, dim, i * kRun, place.index); },
          [&](int i, const Run& run) {
            add_run(run, features + query * dim + i * kRun, dim, sums,
                    [](int, int) { return true; });
          });
      unrolled<Own>([&](int q) {
        store(weights + (query + q) * kChunkPositions + position,
              Array<float, 2>{{sums[q][0], sums[q][1]}});
      });
    });
  }

  // Replaces each score that a query sees by tanh(score * slope).
  FORERUN_INLINE void squash(int chunk, float slope) const {
    each_index(padded() * kChunkPositions, [&](int i) {
      if (!queries[i / kChunkPositions].visible.in_chunk(chunk).has(i % kChunkPositions)) return;
      weights[i] = activate(Activation::kTanh, weights[i] * slope);
    });
  }

  // Turns scores into weights, and has one thread call take(query, peak, mass) for each query that
  // sees the chunk. Half a warp takes each.
  template <class Take>
  FORERUN_INLINE void softmax(int chunk, float scale, Take take) const {
    constexpr int kTerms = kChunkPositions / kLogicalLanes;
    static_assert(Own % 2 == 0);
    const int lane = lane_index() % kLogicalLanes;
    FORERUN_NO_UNROLL
    for (int pair = 2 * warp_index(); pair < count; pair += 2 * kWarps) {
      const int q = pair + lane_index() / kLogicalLanes;
      const Range range = queries[q].visible.in_chunk(chunk);
      float *own = weights + q * kChunkPositions + lane, scores[kTerms], peak = -kInfinity,
            mass = 0;
      unrolled<kTerms>([&](int i) {
        const int first = i * kLogicalLanes;
        scores[i] = range.has(first + lane) ? own[first] * scale : -kInfinity;
        peak = greater(peak, scores[i]);
      });
      peak = largest_over<kLogicalLanes>(peak);
      unrolled<kTerms>([&](int i) { mass += own[i * kLogicalLanes] = exp(scores[i] - peak); });
      mass = sum_over<kLogicalLanes>(mass);
      if (lane == 0 && q < count && !range.empty()) take(queries[q], peak, mass);
    }
  }

  // Calls take(query, feature, the sum of weights * values) for each query that sees the chunk.
  template <class Take>
  FORERUN_INLINE void weigh(const SeenSlabs& seen, int chunk, Take take) const {
    const int pairs = int(seen.is_latent() ? round_up(seen.cache.latent_dim, 16) : dim) / 2;
    each_index(padded() / Own * pairs, [&](int item) {
      const int query = item / pairs * Own, feature = item % pairs * 2;
      Range ranges[Own];
      unrolled<Own>([&](int q) { ranges[q] = queries[query + q].visible.in_chunk(chunk); });
      const Range any = {ranges[0].begin, ranges[Own - 1].end};
      const Range every = {ranges[Own - 1].begin, ranges[0].end};
      if (any.empty()) return;
      float sums[Own][2] = {};
      const auto add = [&](int slab, const Run& run) {
        const int first = slab * kRun;
        const float* factors = weights + query * kChunkPositions + first;
        if (every.has(first) && every.has(first + kRun - 1)) {
          add_run(run, factors, kChunkPositions, sums, [](int, int) { return true; });
        } else {
          add_run(run, factors, kChunkPositions, sums,
                  [&](int q, int place) { return ranges[q].has(first + place); });
        }
      };
      const auto read = [&](int slab) {
        if (seen.is_latent()) return Slab::latent(slabs[slab], dim, feature);
        if (!seen.is_sparse()) return Slab::values(slabs[slab], dim, feature);
        const auto slot_of = [&](int i) {
          const Slot keys = seen.pair_at(chunk * kChunkPositions + slab * kRun + i);
          return Slot{keys.part + seen.cache.part_bytes(), keys.index};
        };
        return Slab::scattered(slot_of, dim, feature);
      };
      each_run(any.begin / kRun, int(divide_up(any.end, kRun)), read, add);
      unrolled<2 * Own>([&](int i) {
        const int q = i / 2;
        if (query + q >= count || ranges[q].empty()) return;
        take(queries[query + q], feature + i % 2, sums[q][i % 2]);
      });
    });
  }
};

}  // namespace forerun::gpu
