// Copies what a cache holds of a chunk into a worker's own room, in the form of plain slabs. So one
// kernel serves sparse and latent attention too, and all queries of a KV head share the copy.
#pragma once

#include <utility>

#include "kernels/attention_tile.h"

namespace forerun::FORERUN_ISA {

// A Slot says where one position lies in a cache.
struct Slot {
  const uint8_t* slab;
  int index;
};

// Copies `Size` neighbouring positions in each of some rows that have a slab's positions.
template <class Item, int Size>
FORERUN_INLINE void copy_columns(uint8_t* target, int to, const uint8_t* source, int from,
                                 int64_t rows) {
  constexpr int kRowBytes = kSlabPositions * sizeof(Item);
  target += to * sizeof(Item), source += from * sizeof(Item);
  for (int64_t at = 0; at < rows * kRowBytes; at += kRowBytes) {
    std::memcpy(target + at, source + at, Size * sizeof(Item));
  }
}

// Makes a chunk of `count` positions, which lie at slot_of(index) in blocks of `size`.
template <class Slab, class SlotOf>
void stage_blocks(Chunk& chunk, int count, int size, SlotOf slot_of, uint8_t* room) {
  using Item = typename Slab::Item;
  const int64_t dim = chunk.dim, part = chunk.part_bytes, row_bytes = dim * sizeof(Item);
  const int64_t codes = kSlabPositions * row_bytes;
  const int64_t scales = (part - codes) / (kSlabPositions * sizeof(float));
  for (int i = 0; i < kChunkSlabs; ++i) {
    chunk.following[i] = chunk.keys[i] = room + 2 * i * part;
    chunk.values[i] = chunk.keys[i] + part;
  }
  with_constant<4>(__builtin_ctz(size), [&](auto power) {
    constexpr int kSize = 1 << power;
    for (int first = 0; first < count; first += kSize) {
      const auto [slab, from] = slot_of(first);
      const Slot next = slot_of(first + kSize);
      if (next.slab != slab) prefetch_bytes(next.slab, part);
      prefetch_bytes(next.slab + part + next.index * row_bytes, row_bytes);
      uint8_t* target = room + first / kSlabPositions * 2 * part;
      const int to = first % kSlabPositions;
      copy_columns<Item, kSize>(target, to, slab, from, dim);
      std::memcpy(target + part + to * row_bytes, slab + part + from * row_bytes,
                  kSize * row_bytes);
      for (int64_t at : {codes, part + codes}) {
        copy_columns<float, kSize>(target + at, to, slab + at, from, scales);
      }
    }
  });
}

// Interleaves the first halves of two vectors, or their second halves.
template <int Half, class Vector, size_t... Index>
FORERUN_INLINE Vector zipped(Vector a, Vector b, std::index_sequence<Index...>) {
  return Vector{(Index % 2 ? b : a)[(Half * sizeof...(Index) + Index) / 2]...};
}

// Transposes a square of items whose rows have 16 bytes.
template <class Item>
FORERUN_INLINE void transpose_square(Item* target, int64_t target_stride, const Item* source) {
  typedef Item Vector __attribute__((vector_size(16)));
  constexpr int kSize = 16 / sizeof(Item);
  Vector rows[kSize], next[kSize];
  FORERUN_UNROLL
  for (int i = 0; i < kSize; ++i) rows[i] = load<Vector>(source + i * kSlabPositions);
  FORERUN_UNROLL
  for (int round = 0; round < __builtin_ctz(kSize); ++round) {
    FORERUN_UNROLL
    for (int i = 0; i < kSize / 2; ++i) {
      next[2 * i] = zipped<0>(rows[i], rows[i + kSize / 2], std::make_index_sequence<kSize>());
      next[2 * i + 1] = zipped<1>(rows[i], rows[i + kSize / 2], std::make_index_sequence<kSize>());
    }
    FORERUN_UNROLL
    for (int i = 0; i < kSize; ++i) rows[i] = next[i];
  }
  FORERUN_UNROLL
  for (int i = 0; i < kSize; ++i) std::memcpy(target + i * target_stride, &rows[i], 16);
}

// Gives the slabs within `range` their values, which are the first features of their keys.
template <class Slab>
void stage_latent_values(Chunk& chunk, Range range, uint8_t* room) {
  using Item = typename Slab::Item;
  constexpr int kSize = 16 / sizeof(Item);
  const int64_t dim = chunk.dim, part = chunk.part_bytes;
  const int64_t codes = kSlabPositions * dim * sizeof(Item);
  for (int slab = range.begin / kSlabPositions; slab * kSlabPositions < range.end; ++slab) {
    const Item* keys = reinterpret_cast<const Item*>(chunk.keys[slab]);
    Item* values = reinterpret_cast<Item*>(room + slab * part);
    for (int64_t feature = 0; feature < chunk.value_dim; feature += kSize) {
      for (int slot = 0; slot < kSlabPositions; slot += kSize) {
        transpose_square(values + slot * dim + feature, dim,
                         keys + feature * kSlabPositions + slot);
      }
    }
    std::memcpy(room + slab * part + codes, chunk.keys[slab] + codes, part - codes);
    chunk.values[slab] = room + slab * part;
  }
}

}  // namespace forerun::FORERUN_ISA
