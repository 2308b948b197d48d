// Computes paged attention. Positions are taken in chunks at fixed absolute offsets; each chunk has
// its own softmax, and chunks merge in order. So a query's result depends neither on its neighbours
// nor on which thread took which chunk.
#pragma once

#include "kernels/chosen_blocks.h"
#include "kernels/staging.h"

namespace forerun::FORERUN_ISA {

// An Attention collects queries of one sequence and one KV head, and takes them all through each
// chunk while that is in the cache.
template <class Slab>
class Attention {
 public:
  Attention(const Frame& frame, const Instruction& op, const Task& task, int kv_head)
      : frame_(frame),
        op_(op),
        task_(task),
        cache_(frame.caches[op.cache]),
        kv_head_(kv_head),
        dim_(int(cache_.padded_dim())),
        heads_(int(frame.buffers[op.input].width / cache_.head_dim)),
        part_(int(task.part)) {}

  void run(int row_end) {
    const int group = heads_ / int(cache_.heads);
    const int capacity = lesser(kMostQueries, kMostFloats / dim_) / kQueryTile * kQueryTile;
    for (int row = int(task_.row_begin); row < row_end; ++row) {
      const Row& place = token_at(row);
      // A row that chooses its blocks shares them with no other.
      const bool is_last = row + 1 == row_end || token_at(row + 1).slabs != place.slabs ||
                           ChosenBlocks(frame_, op_, row + 1);
      const Range visible = visible_to<Range>(frame_, op_, row);
      for (int member = 0; member < group; ++member) {
        queries_[count_++] = {row, kv_head_ * group + member, visible, 0, 0};
        prefetch_head(frame_, cache_, op_.input, row, kv_head_ * group + member);
        if (count_ == capacity || (is_last && member + 1 == group)) flush();
      }
    }
  }

 private:
  static constexpr int kMostQueries = 128, kMostFloats = 24 * kMaxCachedDim;

  struct Query {
    int row, head;
    Range visible;     // in the sequence
    float peak, mass;  // over the chunks that have been merged

    int first_chunk() const { return visible.begin / kChunkPositions; }
    int end_chunk() const { return int(divide_up(visible.end, kChunkPositions)); }
  };

  const Row& token_at(int row) const { return frame_.place_of(op_.input, row); }

  // Computes this task's share of the collected queries' chunks. Where tasks share them, they leave
  // partials in the frame, and whichever ends last merges those.
  void flush() {
    const int first = queries_[0].first_chunk(), chunks = queries_[count_ - 1].end_chunk() - first;
    const int parts = lesser(int(task_.parts), chunks);
    if (part_ < parts) {
      start();
      for (int i = chunks * part_ / parts; i < chunks * (part_ + 1) / parts; ++i) {
        attend(first + i, parts > 1);
      }
      if (parts == 1 || merge_if_last(parts)) finish();
    }
    count_ = 0;
    part_ = (part_ + parts) % int(task_.parts);  // Short sequences go to each task in turn.
  }

  void start() {
    for (int q = 0; q < count_; ++q) {
      Query& query = queries_[q];
      float features[kMaxCachedDim];
      read_head(frame_, cache_, op_.input, op_.angles, query.row, query.head, features);
      prefetch_bytes<true>(output_of(query), cache_.value_dim() * sizeof(float));
      float* column = features_ + q / kQueryTile * kQueryTile * dim_ + q % kQueryTile;
      for (int i = 0; i < dim_; ++i) column[i * kQueryTile] = features[i];
      for (int i = 0; i < dim_; i += kLanes) store(sums_ + q * dim_ + i, F32{});
      const bool has_sink = op_.weight != kAbsent;
      query.peak = has_sink ? frame_.weights[op_.weight].vector()[query.head] : -kInfinity;
      query.mass = has_sink;
    }
  }

  Chunk locate(int index) const {
    const int64_t* table = token_at(queries_[0].row).slabs[cache_.group];
    const Range all = {queries_[0].visible.begin, queries_[count_ - 1].visible.end};
    Chunk chunk = {{}, {}, {}, dim_, round_up(cache_.value_dim(), 16), cache_.part_bytes()};
    const int origin = index * kChunkPositions;
    const Range own = {greater(all.begin - origin, 0), lesser(all.end - origin, kChunkPositions)};
    if (const ChosenBlocks chosen(frame_, op_, queries_[0].row); chosen) {
      const auto place = [&](int i) {
        const int position = chosen.position_of(origin + lesser(i, own.end - 1));
        return Slot{cache_.slab(table[position / kSlabPositions], kv_head_),
                    position % kSlabPositions};
      };
      stage_blocks<Slab>(chunk, own.end, chosen.size, place, frame_.staging);
      return chunk;
    }
    const int first = all.begin / kSlabPositions, last = (all.end - 1) / kSlabPositions;
    const auto slab = [&](int i) {
      return cache_.slab(table[greater(first, lesser(last, index * kChunkSlabs + i))], kv_head_);
    };
    for (int i = 0; i < kChunkSlabs; ++i) {
      chunk.keys[i] = slab(i);
      chunk.values[i] = slab(i) + chunk.part_bytes;
      chunk.following[i] = slab(kChunkSlabs + i);
    }
    if (cache_.latent_dim) stage_latent_values<Slab>(chunk, own, frame_.staging);
    return chunk;
  }

  void attend(int index, bool is_shared) {
    const Chunk chunk = locate(index);
    const int origin = index * kChunkPositions;
    const float* slope = op_.table == kAbsent ? nullptr : frame_.weights[op_.table].vector();
    QueryTile tile;
    for (int first = 0; first < count_; first += kQueryTile) {
      const int size = lesser(kQueryTile, count_ - first);
      for (int q = 0; q < size; ++q) {
        const Range visible = queries_[first + q].visible;
        tile.ranges[q] = {greater(visible.begin - origin, 0),
                          lesser(visible.end - origin, kChunkPositions)};
      }
      if (tile.ranges[0].begin >= tile.ranges[size - 1].end) continue;
      tile.features = features_ + first * dim_;
      with_constant<kQueryTile>(size, [&](auto queries) {
        attend_chunk<Slab, queries>(chunk, tile, float(op_.scalar), slope);
      });
      for (int q = 0; q < size; ++q) {
        if (tile.ranges[q].empty()) continue;
        if (is_shared) {
          std::memcpy(shared_partial(first + q, index), &tile.partials[q], partial_bytes());
        } else {
          merge(first + q, tile.partials[q]);
        }
      }
    }
  }

  size_t partial_bytes() const { return (kPartialHeader + dim_) * sizeof(float); }
  int64_t place_of(int q) const { return int64_t(queries_[q].row) * heads_ + queries_[q].head; }

  float* shared_partial(int q, int chunk) const {
    return frame_.shared_attention.partials +
           (place_of(q) * frame_.chunks + chunk) * (kPartialHeader + dim_);
  }

  bool merge_if_last(int parts) {
    int32_t* arrivals = frame_.shared_attention.arrivals + place_of(0);
    if (__atomic_add_fetch(arrivals, 1, __ATOMIC_ACQ_REL) != parts) return false;
    __atomic_store_n(arrivals, 0, __ATOMIC_RELAXED);
    for (int q = 0; q < count_; ++q) {
      for (int chunk = queries_[q].first_chunk(); chunk < queries_[q].end_chunk(); ++chunk) {
        Partial partial;
        std::memcpy(&partial, shared_partial(q, chunk), partial_bytes());
        merge(q, partial);
      }
    }
    return true;
  }

  // Merges a chunk's Partial into a query's running sum, and rescales both to the higher peak.
  void merge(int q, const Partial& partial) {
    Query& query = queries_[q];
    const float peak = greater(query.peak, partial.peak);
    const F32 factors = exp(F32{query.peak, partial.peak} - peak);
    const F32 kept = splat(factors[0]), added = splat(factors[1]);
    float* sum = sums_ + q * dim_;
    for (int i = 0; i < dim_; i += kLanes) {
      store(sum + i, fma(load(partial.sum + i), added, load(sum + i) * kept));
    }
    query.mass = partial.mass * added[0] + query.mass * kept[0];
    query.peak = peak;
  }

  float* output_of(const Query& query) const {
    return frame_.row_of(op_.output, query.row) + query.head * cache_.value_dim();
  }

  void finish() const {
    const int size = int(cache_.value_dim());
    for (int q = 0; q < count_; ++q) {
      float* output = output_of(queries_[q]);
      for (int i = 0; i < size; i += kLanes) {
        store_within(output, i, size, load(sums_ + q * dim_ + i) / queries_[q].mass);
      }
    }
  }

  const Frame& frame_;
  const Instruction& op_;
  const Task& task_;
  const KvCache& cache_;
  const int kv_head_, dim_, heads_;
  int part_, count_ = 0;
  Query queries_[kMostQueries];
  alignas(kCacheLine) float features_[kMostFloats], sums_[kMostFloats];
};

}  // namespace forerun::FORERUN_ISA
