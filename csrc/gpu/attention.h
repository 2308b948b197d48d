// Computes paged attention, with the chunks and the merges of kernels/attention.h.
//
// A block takes a tile of one KV head's queries. In a large step it goes through their chunks in
// turn. In a step of few rows each chunk is a job of its own, which leaves a partial to merge
// later.
#pragma once

#include "gpu/attention_tile.h"

namespace forerun::gpu {

template <class Slab, int Own>
class Attention {
 public:
  FORERUN_INLINE Attention(const Frame& frame, const Instruction& op)
      : frame_(frame),
        op_(op),
        cache_(frame.caches[op.cache]),
        head_dim_(int(cache_.head_dim)),
        dim_(int(cache_.padded_dim())),
        heads_(int(frame.buffers[op.input].width) / head_dim_),
        group_(heads_ / int(cache_.heads)),
        rows_(frame.rows_in(op.output)) {}

  // Returns the most chunks that the queries of one sequence see, in a step of few rows.
  FORERUN_INLINE int reach() const {
    const int in_window = int(divide_up(cache_.window + kFewRows, kChunkPositions)) + 1;
    return cache_.window ? lesser(int(frame_.chunks), in_window) : int(frame_.chunks);
  }

  // With a `reach` above 1, so many jobs share the chunks of each tile, and merge() must follow.
  FORERUN_INLINE void run(int reach) const {
    const int queries = rows_ * group_, kv_heads = int(cache_.heads);
    // A larger tile reads keys and values less often, but each block should have a job.
    const int wanted = int(round_up((rows_ * heads_ * reach - 1) / num_blocks() + 1, Own));
    const int size = lesser(wanted, int(schedule().tile_queries));
    const int tiles = (queries + size - 1) / size;
    FORERUN_NO_UNROLL
    for (int job = block_index(); job < tiles * kv_heads * reach; job += num_blocks()) {
      const int kv_head = job % kv_heads, part = job / kv_heads / tiles;
      int first = job / kv_heads % tiles * size;
      FORERUN_NO_UNROLL
      for (const int end = lesser(first + size, queries); first < end;) {
        int row = first / group_ + 1;  // the first that sees other positions
        while (row * group_ < end && shares_positions(row)) ++row;
        const int count = lesser(row * group_, end) - first;
        attend(kv_head, first, count, reach > 1 ? part : kAbsent);
        first += count;
      }
    }
  }

  // Merges the partials. A block takes a query, and a thread a feature.
  FORERUN_INLINE void merge() const {
    FORERUN_NO_UNROLL
    for (int job = block_index(); job < rows_ * heads_; job += num_blocks()) {
      const Query query = query_of(job / heads_, job % heads_);
      const int first = query.visible.first_chunk(), count = query.visible.end_chunk() - first;
      const float* partials = partial_of(query, first);
      const int stride = kPartialHeader + dim_;
      float *peaks = work_floats(), *kept = peaks + count, *added = kept + count;
      each_index(count, [&](int i) { peaks[i] = partials[i * stride]; });
      sync_block();
      Query running = query;
      int seen = 0;
      each_index(count, [&](int i) {
        for (; seen < i; ++seen) running.peak = greater(running.peak, peaks[seen]);
        Query next = running;
        rescale(next, peaks[i]);
        kept[i] = next.kept, added[i] = next.added;
      });
      sync_block();
      each_index(value_dim(), [&](int feature) {
        float sum = 0, mass = query.mass;
        const auto read = [&](int i) {
          return Array<float, 2>{
              {partials[i * stride + 1], partials[i * stride + kPartialHeader + feature]}};
        };
        in_batches<16>(0, count, 1, read, [&](int i, const Array<float, 2>& partial) {
          mass = partial[0] * added[i] + mass * kept[i];
          sum = fma(partial[1], added[i], sum * kept[i]);
        });
        output_of(query)[feature] = sum / mass;
      });
      sync_block();
    }
  }

 private:
  FORERUN_INLINE const Row& token_at(int row) const { return frame_.place_of(op_.input, row); }

  FORERUN_INLINE int value_dim() const {
    return kHasLatentCache ? int(cache_.value_dim()) : head_dim_;
  }

  // Says whether a row is of the sequence of the one before, and has chosen no blocks.
  FORERUN_INLINE bool shares_positions(int row) const {
    return token_at(row).slabs == token_at(row - 1).slabs && !ChosenBlocks(frame_, op_, row);
  }

  FORERUN_INLINE Query query_of(int row, int head) const {
    const Range visible = visible_to<Range>(frame_, op_, row);
    const bool has_sink = op_.weight != kAbsent;
    const float peak = has_sink ? frame_.weights[op_.weight].vector()[head] : -kInfinity;
    return {row, head, visible, peak, float(has_sink), 0, 0};
  }

  FORERUN_INLINE float* partial_of(const Query& query, int chunk) const {
    const int64_t place = (query.row * heads_ + query.head) * frame_.chunks + chunk;
    return frame_.shared_attention.partials + place * (kPartialHeader + dim_);
  }

  FORERUN_INLINE float* output_of(const Query& query) const {
    return frame_.row_of(op_.output, query.row) + query.head * value_dim();
  }

  // Moves a query on to the higher of its peak and a chunk's.
  static FORERUN_INLINE void rescale(Query& query, float of_chunk) {
    const float peak = greater(query.peak, of_chunk);
    query.kept = exp(query.peak - peak), query.added = exp(of_chunk - peak), query.peak = peak;
  }

  // Takes queries of one sequence through one `part` of their chunks or, for kAbsent, through all.
  FORERUN_INLINE void attend(int kv_head, int first, int count, int part) const {
    const AttentionTile<Slab, Own> tile(count, dim_);
    const auto row_of = [&](int q) { return (first + lesser(q, count - 1)) / group_; };
    const auto head_of = [&](int q) {
      return kv_head * group_ + (first + lesser(q, count - 1)) % group_;
    };
    int begin = query_of(row_of(0), 0).visible.first_chunk();
    int end = query_of(row_of(count), 0).visible.end_chunk();
    if (part != kAbsent) begin += part, end = lesser(end, begin + 1);
    if (begin >= end) return;
    each_index(tile.padded(), [&](int q) { tile.queries[q] = query_of(row_of(q), head_of(q)); });
    each_index(tile.padded() * dim_, [&](int i) {
      const int q = i / dim_;
      tile.features[i] =
          Head(frame_, op_.input, op_.angles, row_of(q), head_of(q), head_dim_)[i % dim_];
    });
    const SeenSlabs seen = {
        cache_, token_at(row_of(0)).slabs[cache_.group], kv_head, {frame_, op_, row_of(0)}};
    sync_block();
    FORERUN_NO_UNROLL
    for (int chunk = begin; chunk < end; ++chunk) {
      tile.score(seen, chunk);
      sync_block();
      if (op_.table != kAbsent) {
        tile.squash(chunk, frame_.weights[op_.table].vector()[0]);
        sync_block();
      }
      tile.softmax(chunk, float(op_.scalar), [&](Query& query, float peak, float mass) {
        if (part != kAbsent) return store(partial_of(query, chunk), Array<float, 2>{{peak, mass}});
        rescale(query, peak);
        query.mass = mass * query.added + query.mass * query.kept;
      });
      sync_block();
      tile.weigh(seen, chunk, [&](const Query& query, int feature, float sum) {
        if (part != kAbsent) return store(partial_of(query, chunk) + kPartialHeader + feature, sum);
        if (feature >= value_dim()) return;
        float& output = output_of(query)[feature];  // It holds the sum so far.
        sum =
            fma(sum, query.added, (chunk == query.visible.first_chunk() ? 0 : output) * query.kept);
        output = chunk + 1 == query.visible.end_chunk() ? sum / query.mass : sum;
      });
      sync_block();
    }
  }

  const Frame& frame_;
  const Instruction& op_;
  const KvCache& cache_;
  const int head_dim_, dim_, heads_, group_, rows_;
};

}  // namespace forerun::gpu
