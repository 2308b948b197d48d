// Computes the attention of a few queries over one chunk of a KV head, with a softmax of its own.
#pragma once

#include "kernels/kv_slabs.h"
#include "kernels/prefetch.h"

namespace forerun::FORERUN_ISA {

// A tile is some queries times some vectors, of positions or of features. Its sums fill the
// registers, and its positions are whole slabs.
constexpr int kTileSums = 3 * kFloatRows, kFewestVectors = greater(2, kSlabPositions / kLanes);
constexpr int kQueryTile = lesser(6, kTileSums / kFewestVectors);
constexpr int vectors_for(int queries) { return 4 * queries <= kTileSums ? 4 : kFewestVectors; }
constexpr int kChunkSlabs = kChunkPositions / kSlabPositions;

// A Range is the positions [begin, end), counted from the start of a chunk or of a sequence.
struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
};

// A Chunk says where one KV head's part of one chunk lies.
struct Chunk {
  const uint8_t *keys[kChunkSlabs], *values[kChunkSlabs];  // by slab
  const uint8_t* following[kChunkSlabs];                   // the next chunk's keys, to prefetch
  int64_t dim, value_dim, part_bytes;                      // The first two are padded.
};

// A Partial is a query's attention over one chunk. A copy of it is only as long as a head needs.
struct Partial {
  float peak, mass;  // The mass and the sum are relative to exp(peak).
  float unused[kPartialHeader - 2];
  float sum[kMaxCachedDim];  // of weights * values
};

// Holds the work of up to kQueryTile queries, which are in order of position, on one chunk.
struct alignas(kCacheLine) QueryTile {
  float weights[kQueryTile][kChunkPositions];  // scores, and then their exponentials
  Partial partials[kQueryTile];
  Range ranges[kQueryTile];  // in the chunk
  const float* features;     // [feature][kQueryTile]
};

// Adds vector_of(v) * factor_of(q) to sums[q][v]. Whichever are fewer stay in registers.
template <int Queries, int Vectors, class Vector, class Factor>
FORERUN_INLINE void add_outer_product(F32 (&sums)[Queries][Vectors], Vector vector_of,
                                      Factor factor_of) {
  FORERUN_UNROLL
  for (int i = 0; i < Queries * Vectors; ++i) {
    const int q = Queries < Vectors ? i % Queries : i / Vectors;
    const int v = Queries < Vectors ? i / Queries : i % Vectors;
    sums[q][v] = fma(vector_of(v), splat(factor_of(q)), sums[q][v]);
  }
}

// Prefetches the scales of a slab's keys or values, if it has any.
template <class Slab>
FORERUN_INLINE void prefetch_scales(const Chunk& chunk, const uint8_t* part) {
  const int64_t codes_end = chunk.dim * kSlabPositions * sizeof(typename Slab::Item);
  for (int64_t at = codes_end; at < chunk.part_bytes; at += kCacheLine) prefetch_far(part + at);
}

// Computes the queries' scores against a chunk's keys, and meanwhile prefetches its values. A lane
// is a position. Slots that were never written give garbage, which softmax() masks out.
template <class Slab, int Queries>
void score(const Chunk& chunk, QueryTile& tile) {
  using Item = typename Slab::Item;
  constexpr int kVectors = vectors_for(Queries), kStride = kVectors * kLanes;
  constexpr int kSlabs = kStride / kSlabPositions, kSlabVectors = kVectors / kSlabs;
  constexpr int kLineFeatures = kCacheLine / kSlabPositions / sizeof(Item);
  const int begin = tile.ranges[0].begin, last = tile.ranges[Queries - 1].end - 1;
  const int64_t dim = chunk.dim, part_bytes = chunk.part_bytes;
  for (int first = begin / kStride * kStride; first <= last; first += kStride) {
    const Item* keys[kSlabs];
    for (int s = 0; s < kSlabs; ++s) {
      const int position = greater(lesser(first + s * kSlabPositions, last), begin);
      keys[s] = reinterpret_cast<const Item*>(chunk.keys[position / kSlabPositions]);
      prefetch_scales<Slab>(chunk, chunk.values[position / kSlabPositions]);
    }
    F32 scores[Queries][kVectors] = {};
    const float* features = tile.features;
    FORERUN_NO_UNROLL
    for (int64_t line = 0; line < dim; line += kLineFeatures) {
      FORERUN_UNROLL
      for (int s = 0; s < kSlabs; ++s) {
        prefetch_far(keys[s] + line * kSlabPositions + part_bytes / sizeof(Item));
      }
      FORERUN_UNROLL
      for (int step = 0; step < kLineFeatures; ++step, features += kQueryTile) {
        const auto keys_of = [&](int v) FORERUN_ALWAYS {
          return Slab::keys(keys[v / kSlabVectors], dim, line, step, v % kSlabVectors * kLanes);
        };
        add_outer_product(scores, keys_of, [&](int q) FORERUN_ALWAYS { return features[q]; });
      }
    }
    FORERUN_UNROLL
    for (int i = 0; i < Queries * kVectors; ++i) {
      store(tile.weights[i / kVectors] + first + i % kVectors * kLanes,
            scores[i / kVectors][i % kVectors]);
    }
  }
}

// Replaces each score that softmax() will read by tanh(score * slope).
inline void squash(float* scores, Range range, float slope) {
  const int end = int(round_up(range.end, kLogicalLanes));
  for (int i = range.begin / kLogicalLanes * kLogicalLanes; i < end; i += kLanes) {
    store(scores + i, activate(Activation::kTanh, load(scores + i) * slope));
  }
}

// Turns one query's scores into weights.
FORERUN_INLINE void softmax(float* weights, Range range, float scale, Partial& partial) {
  const int begin = range.begin / kLogicalLanes * kLogicalLanes;
  const int end = int(round_up(range.end, kLogicalLanes));
  const bool is_whole = begin == range.begin && end == range.end;
  F32 peaks = splat(-kInfinity);
  for (int i = begin; i < end; i += kLanes) {
    F32 scores = load(weights + i) * scale;
    if (!is_whole) {
      const I32 positions = lane_indices(i);
      const auto is_seen = (positions >= range.begin) & (positions < range.end);
      scores = is_seen ? scores : splat(-kInfinity);
    }
    store(weights + i, scores);
    peaks = scores > peaks ? scores : peaks;
  }
  const float peak = partial.peak = largest_lane(peaks);
  partial.mass = ordered_sum(begin, end, [&](int i) {
    const F32 exponentials = exp(load(weights + i) - peak);
    store(weights + i, exponentials);
    return exponentials;
  });
}

// Adds weights * values over `range` to the sums of the queries from `query` on, in order, and
// meanwhile prefetches the next chunk's keys. A lane is a feature.
template <class Slab, int Queries, int Vectors>
FORERUN_INLINE void weigh_features(const Chunk& chunk, Range range, int64_t feature,
                                   QueryTile& tile, int query) {
  using Item = typename Slab::Item;
  const auto place = [&](int i) {
    return tile.partials[query + i / Vectors].sum + feature + i % Vectors * kLanes;
  };
  const int64_t dim = chunk.dim;
  F32 sums[Queries][Vectors];
  FORERUN_UNROLL
  for (int i = 0; i < Queries * Vectors; ++i) sums[i / Vectors][i % Vectors] = load(place(i));
  for (int slab = range.begin / kSlabPositions; slab * kSlabPositions < range.end; ++slab) {
    const int origin = slab * kSlabPositions, end = lesser(range.end - origin, kSlabPositions);
    const Item* values = reinterpret_cast<const Item*>(chunk.values[slab]);
    const Item* ahead = reinterpret_cast<const Item*>(chunk.following[slab]) + feature;
    const float* weights = tile.weights[query] + origin;
    prefetch_scales<Slab>(chunk, chunk.following[slab]);
    FORERUN_NO_UNROLL
    for (int64_t slot = greater(range.begin - origin, 0); slot < end; ++slot) {
      FORERUN_UNROLL
      for (int i = 0; i < Vectors * kLanes; i += kCacheLine / sizeof(Item)) {
        prefetch_far(ahead + slot * dim + i);
      }
      add_outer_product(
          sums,
          [&](int v)
              FORERUN_ALWAYS { return Slab::values(values, dim, feature + v * kLanes, slot); },
          [&](int q) FORERUN_ALWAYS { return weights[q * kChunkPositions + slot]; });
    }
  }
  FORERUN_UNROLL
  for (int i = 0; i < Queries * Vectors; ++i) store(place(i), sums[i / Vectors][i % Vectors]);
}

template <class Slab, int Queries>
void weigh_values(const Chunk& chunk, Range range, QueryTile& tile, int query) {
  constexpr int kVectors = vectors_for(Queries);
  int feature = 0;
  for (; feature + kVectors * kLanes <= chunk.value_dim; feature += kVectors * kLanes) {
    weigh_features<Slab, Queries, kVectors>(chunk, range, feature, tile, query);
  }
  for (; feature < chunk.value_dim; feature += kLanes) {
    weigh_features<Slab, Queries, 1>(chunk, range, feature, tile, query);
  }
}

// Fills in the partials of the queries that see any of the chunk. Any `slope` is that of a cap.
template <class Slab, int Queries>
void attend_chunk(const Chunk& chunk, QueryTile& tile, float scale, const float* slope) {
  score<Slab, Queries>(chunk, tile);
  // What all queries see is weighed for all at once; the rest, before and after, one by one.
  const Range shared = {tile.ranges[Queries - 1].begin, tile.ranges[0].end};
  const auto weigh_alone = [&](int q, Range range) {
    if (!range.empty()) weigh_values<Slab, 1>(chunk, range, tile, q);
  };
  FORERUN_NO_UNROLL
  for (int q = 0; q < Queries; ++q) {
    const Range range = tile.ranges[q];
    if (range.empty()) continue;
    if (slope) squash(tile.weights[q], range, *slope);
    softmax(tile.weights[q], range, scale, tile.partials[q]);
    for (int i = 0; i < chunk.dim; i += kLanes) store(tile.partials[q].sum + i, F32{});
    weigh_alone(q, {range.begin, shared.empty() ? range.end : shared.begin});
  }
  if (shared.empty()) return;
  weigh_values<Slab, Queries>(chunk, shared, tile, 0);
  FORERUN_NO_UNROLL
  for (int q = 0; q < Queries; ++q) weigh_alone(q, {shared.end, tile.ranges[q].end});
}

}  // namespace forerun::FORERUN_ISA
