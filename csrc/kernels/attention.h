// Computes paged attention. Positions are taken in chunks at fixed absolute offsets; each chunk has
// its own softmax, and chunks merge in order. So a query's result never depends on its neighbours.
#pragma once

#include "kernels/api.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA {

constexpr int kChunkPositions = 256;
// A tile is some queries times some vectors, of positions or of features. Its sums fill the
// registers, and its positions are whole slabs.
constexpr int kTileSums = 3 * kFloatRows, kFewestVectors = greater(2, kSlabPositions / kLanes);
constexpr int kQueryTile = lesser(8, kTileSums / kFewestVectors);
constexpr int vectors_for(int queries) { return 4 * queries <= kTileSums ? 4 : kFewestVectors; }

// Copies one head of `buffer`, rotates it if the instruction has angles, and pads it with zeros.
inline void read_head(const Frame& frame, const KvCache& cache, int64_t buffer, int64_t angles,
                      int row, int head, float* target) {
  const int head_dim = int(cache.head_dim);
  const float* source = frame.row_of(buffer, row) + head * head_dim;
  if (angles == kAbsent) {
    std::memcpy(target, source, head_dim * sizeof(float));
  } else {
    const int half = int(frame.buffers[angles].width / 2);
    rotate_head(source, head_dim, frame.row_of(angles, row), half, target);
  }
  for (int i = head_dim; i < cache.padded_dim(); ++i) target[i] = 0;
}

inline void round_to_cache(const float* values, int size, uint16_t* target) {
  constexpr float kLargestHalf = 65504;
  for (int i = 0; i < size; i += kLanes) {
    F32 value = load(values + i);
    value = value > kLargestHalf ? splat(kLargestHalf) : value;
    store_f16(target + i, value < -kLargestHalf ? splat(-kLargestHalf) : value);
  }
}

inline void store_kv(const Frame& frame, const Instruction& op, int row, int head) {
  const KvCache& cache = frame.caches[op.cache];
  const int position = frame.rows[row].position, slot = position % kSlabPositions;
  const int padded_dim = int(cache.padded_dim());
  uint16_t* keys = cache.keys(frame.rows[row].slabs[cache.group][position / kSlabPositions], head);
  float features[kMaxHeadDim];
  uint16_t key[kMaxHeadDim];
  read_head(frame, cache, op.input, op.angles, row, head, features);
  round_to_cache(features, padded_dim, key);
  for (int i = 0; i < padded_dim; ++i) keys[i * kSlabPositions + slot] = key[i];
  read_head(frame, cache, op.second, kAbsent, row, head, features);
  round_to_cache(features, padded_dim, keys + cache.key_halves() + slot * padded_dim);
}

// A Range is the positions [begin, end), counted from the start of a chunk or of a sequence.
struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
};

struct alignas(kCacheLine) Query {
  float features[kMaxHeadDim];
  float weights[kChunkPositions];  // the chunk's scores, then their exponentials
  float chunk_sum[kMaxHeadDim];    // of weights * values
  float sum[kMaxHeadDim];          // over the chunks so far, relative to exp(peak)
  float peak, mass, chunk_peak, chunk_mass;
  Range visible;  // in the sequence
  Range range;    // in the chunk
  float* output;
};

// A Chunk is one KV head's part of one chunk.
struct Chunk {
  const uint16_t* keys[kChunkPositions / kSlabPositions];
  const uint16_t* following[4];  // the first slabs of the next chunk, to prefetch
  int head_dim, padded_dim;
  Range range;  // all that any query of the tile sees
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

// Computes the queries' scores against a chunk's keys. A lane is a position. Slots that were never
// written give garbage, which softmax() masks out.
template <int Queries>
void score(const Chunk& chunk, Query* queries) {
  constexpr int kVectors = vectors_for(Queries), kStride = kVectors * kLanes;
  constexpr int kSlabs = kStride / kSlabPositions, kSlabVectors = kVectors / kSlabs;
  constexpr int kFeaturesAtOnce = 4, kLineHalves = kCacheLine / 2;
  const int last = chunk.range.end - 1, to_values = chunk.padded_dim * kSlabPositions;
  const auto slab_at = [&](int position) {
    return chunk.keys[greater(lesser(position, last), chunk.range.begin) / kSlabPositions];
  };
  for (int first = chunk.range.begin / kStride * kStride; first <= last; first += kStride) {
    const uint16_t *keys[kSlabs], *next[kSlabs];
    for (int s = 0; s < kSlabs; ++s) {
      keys[s] = slab_at(first + s * kSlabPositions);
      next[s] = first + kStride <= last ? slab_at(first + kStride + s * kSlabPositions)
                                        : chunk.following[s];
    }
    F32 scores[Queries][kVectors] = {};
    FORERUN_NO_UNROLL
    for (int64_t feature = 0; feature < chunk.padded_dim; feature += kFeaturesAtOnce) {
      const int64_t offset = feature * kSlabPositions;
      // Slabs may lie anywhere, so fetch as much of the next keys, and of these
      // values, as this round reads.
      FORERUN_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        __builtin_prefetch(next[i / 2] + offset + i % 2 * kLineHalves);
        __builtin_prefetch(keys[i / 2] + to_values + offset + i % 2 * kLineHalves, 0, 2);
      }
      FORERUN_UNROLL
      for (int step = 0; step < kFeaturesAtOnce; ++step) {
        const auto key_of = [&](int v) {
          return load_f16(keys[v / kSlabVectors] + offset + step * kSlabPositions +
                          v % kSlabVectors * kLanes);
        };
        add_outer_product(scores, key_of,
                          [&](int q) { return queries[q].features[feature + step]; });
      }
    }
    FORERUN_UNROLL
    for (int i = 0; i < Queries * kVectors; ++i) {
      store(queries[i / kVectors].weights + first + i % kVectors * kLanes,
            scores[i / kVectors][i % kVectors]);
    }
  }
}

inline void softmax(Query& query, float scale) {
  const Range range = query.range;
  const int begin = range.begin / kLogicalLanes * kLogicalLanes;
  F32 peaks = splat(-kInfinity);
  for (int i = begin; i < round_up(range.end, kLogicalLanes); i += kLanes) {
    const I32 positions = lane_indices(i);
    const I32 seen = (positions >= range.begin) & (positions < range.end);
    const F32 scores = seen ? load(query.weights + i) * scale : splat(-kInfinity);
    store(query.weights + i, scores);
    peaks = scores > peaks ? scores : peaks;
  }
  const float peak = query.chunk_peak = largest_lane(peaks);
  query.chunk_mass = ordered_sum(begin, range.end, [&](int i) {
    const F32 weights = exp(load(query.weights + i) - peak);
    store(query.weights + i, weights);
    return weights;
  });
}

// Adds weights * values over `range` to chunk_sum, in order. A lane is a feature.
template <int Queries, int Vectors>
FORERUN_INLINE void weigh_features(const Chunk& chunk, Range range, int feature, Query* queries) {
  F32 sums[Queries][Vectors];
  FORERUN_UNROLL
  for (int i = 0; i < Queries * Vectors; ++i) {
    sums[i / Vectors][i % Vectors] =
        load(queries[i / Vectors].chunk_sum + feature + i % Vectors * kLanes);
  }
  for (int64_t position = range.begin; position < range.end;) {
    const int64_t slab = position / kSlabPositions;
    const int64_t slab_end = lesser<int64_t>(range.end, (slab + 1) * kSlabPositions);
    const uint16_t* values = chunk.keys[slab] +
                             (kSlabPositions + position % kSlabPositions) * chunk.padded_dim +
                             feature;
    for (; position < slab_end; ++position, values += chunk.padded_dim) {
      add_outer_product(
          sums, [&](int v) { return load_f16(values + v * kLanes); },
          [&](int q) { return queries[q].weights[position]; });
    }
  }
  FORERUN_UNROLL
  for (int i = 0; i < Queries * Vectors; ++i) {
    store(queries[i / Vectors].chunk_sum + feature + i % Vectors * kLanes,
          sums[i / Vectors][i % Vectors]);
  }
}

template <int Queries>
void weigh_values(const Chunk& chunk, Range range, Query* queries) {
  if (range.empty()) return;
  constexpr int kVectors = vectors_for(Queries);
  int feature = 0;
  for (; feature + kVectors * kLanes <= chunk.padded_dim; feature += kVectors * kLanes) {
    weigh_features<Queries, kVectors>(chunk, range, feature, queries);
  }
  for (; feature < chunk.padded_dim; feature += kLanes) {
    weigh_features<Queries, 1>(chunk, range, feature, queries);
  }
}

// Merges a chunk's softmax into the query's running sum, rescaling both to the higher peak.
inline void merge_chunk(Query& query, int padded_dim) {
  const float peak = greater(query.peak, query.chunk_peak);
  const F32 kept = exp(splat(query.peak - peak)), added = exp(splat(query.chunk_peak - peak));
  for (int i = 0; i < padded_dim; i += kLanes) {
    store(query.sum + i, fma(load(query.chunk_sum + i), added, load(query.sum + i) * kept));
  }
  query.mass = query.chunk_mass * added[0] + query.mass * kept[0];
  query.peak = peak;
}

// Attends over one chunk. The queries are in order of position, so their ranges' ends are too.
template <int Queries>
void attend_chunk(const Chunk& chunk, Query* queries, float scale) {
  score<Queries>(chunk, queries);
  // What all queries see is weighed for all at once; the rest, before and after, one by one.
  const Range shared = {queries[Queries - 1].range.begin, queries[0].range.end};
  for (Query* query = queries; query < queries + Queries; ++query) {
    if (query->range.empty()) continue;
    softmax(*query, scale);
    for (int i = 0; i < chunk.padded_dim; i += kLanes) store(query->chunk_sum + i, F32{});
    const int before = shared.empty() ? query->range.end : shared.begin;
    weigh_values<1>(chunk, {query->range.begin, before}, query);
  }
  weigh_values<Queries>(chunk, shared, queries);
  for (Query* query = queries; query < queries + Queries; ++query) {
    if (query->range.empty()) continue;
    if (!shared.empty()) weigh_values<1>(chunk, {shared.end, query->range.end}, query);
    merge_chunk(*query, chunk.padded_dim);
  }
}

// Finishes queries that belong to one sequence and one KV head.
inline void attend_tile(const KvCache& cache, const Instruction& op, const int64_t* slabs, int head,
                        Query* queries, int count) {
  Chunk chunk;
  chunk.head_dim = int(cache.head_dim);
  chunk.padded_dim = int(cache.padded_dim());
  const int first = queries[0].visible.begin / kChunkPositions * kChunkPositions;
  for (int origin = first; origin < queries[count - 1].visible.end; origin += kChunkPositions) {
    for (int q = 0; q < count; ++q) {
      const Range visible = queries[q].visible;
      queries[q].range = {greater(visible.begin - origin, 0),
                          lesser(visible.end - origin, kChunkPositions)};
    }
    chunk.range = {queries[0].range.begin, queries[count - 1].range.end};
    for (int slab = chunk.range.begin / kSlabPositions; slab * kSlabPositions < chunk.range.end;
         ++slab) {
      chunk.keys[slab] = cache.keys(slabs[origin / kSlabPositions + slab], head);
    }
    const int last_slab = (queries[count - 1].visible.end - 1) / kSlabPositions;
    for (int i = 0; i < 4; ++i) {
      const int slab = lesser((origin + kChunkPositions) / kSlabPositions + i, last_slab);
      chunk.following[i] = cache.keys(slabs[slab], head);
    }
    with_constant<kQueryTile>(
        count, [&](auto size) { attend_chunk<size>(chunk, queries, float(op.scalar)); });
  }
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < chunk.head_dim; i += kLanes) {
      store_within(queries[q].output, i, chunk.head_dim,
                   load(queries[q].sum + i) / queries[q].mass);
    }
  }
}

// Runs attention for one KV head. Its query heads, over consecutive rows of a sequence, share each
// pass over its cache.
inline void attend(const Frame& frame, const Instruction& op, int row_begin, int row_end,
                   int kv_head) {
  const KvCache& cache = frame.caches[op.cache];
  const int head_dim = int(cache.head_dim);
  const int group = int(frame.buffers[op.input].width / head_dim / cache.heads);
  Query queries[kQueryTile];
  int count = 0;
  for (int row = row_begin; row < row_end; ++row) {
    const Row& place = frame.rows[row];
    const bool ends_run = row + 1 == row_end || frame.rows[row + 1].slabs != place.slabs;
    const int end = place.position + 1;
    for (int member = 0; member < group; ++member) {
      const int head = kv_head * group + member;
      Query& query = queries[count++];
      read_head(frame, cache, op.input, op.angles, row, head, query.features);
      for (int i = 0; i < cache.padded_dim(); i += kLanes) store(query.sum + i, F32{});
      const bool has_sink = op.weight != kAbsent;
      query.peak = has_sink ? frame.weights[op.weight].vector()[head] : -kInfinity;
      query.mass = has_sink;
      query.visible = {cache.window && cache.window < end ? end - int(cache.window) : 0, end};
      query.output = frame.row_of(op.output, row) + head * head_dim;
      if (count == kQueryTile || (ends_run && member + 1 == group)) {
        attend_tile(cache, op, place.slabs[cache.group], kv_head, queries, count);
        count = 0;
      }
    }
  }
}

}  // namespace forerun::FORERUN_ISA
