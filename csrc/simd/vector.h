// Defines what all instruction sets share, on top of the one that this unit is compiled for.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "layout.h"

#define FORERUN_ALWAYS __attribute__((always_inline))
#define FORERUN_INLINE inline FORERUN_ALWAYS
#define FORERUN_NO_UNROLL _Pragma("GCC unroll 1")
#define FORERUN_UNROLL _Pragma("GCC unroll 32")

namespace forerun::FORERUN_ISA {
template <int Bits, int Rows, int Vectors, class = void>
struct DotTile;

// Returns how much of a zero point the offsets carry where they are pairs of int16, in which a
// larger one would overflow. The Dot multiplies them by the rest.
constexpr int offset_factor(int zero_point) { return zero_point > 32 ? 8 : zero_point; }
}  // namespace forerun::FORERUN_ISA

#include FORERUN_SIMD_HEADER

namespace forerun::FORERUN_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int kCacheLine = 64;

template <class Vector = F32>
FORERUN_INLINE Vector load(const void* source) {
  Vector values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

FORERUN_INLINE void store(float* target, F32 values) {
  std::memcpy(target, &values, sizeof values);
}

template <class To, class From>
FORERUN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

FORERUN_INLINE float square_root(float value) { return __builtin_sqrtf(value); }

// Copies a value to all lanes. Subtracting zero keeps every bit, that of -0 too, so the compiler
// emits a plain broadcast.
FORERUN_INLINE F32 splat(float value) { return value - F32{}; }

FORERUN_INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }

FORERUN_INLINE I32 lane_indices(int first) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kIndices) + first;
}

// Loads values[index...], with `fill` in the lanes at or past `size`, whose memory is not touched.
FORERUN_INLINE F32 load_within(const float* values, int index, int size, float fill) {
  if (__builtin_expect(index + kLanes <= size, 1)) return load(values + index);
  float tail[kLanes];
  for (int i = 0; i < kLanes; ++i) tail[i] = index + i < size ? values[index + i] : fill;
  return load(tail);
}

FORERUN_INLINE void store_within(float* target, int index, int size, F32 values) {
  if (__builtin_expect(index + kLanes <= size, 1)) return store(target + index, values);
  for (int i = 0; index + i < size; ++i) target[index + i] = values[i];
}

// A GPU's threads share these four loops. The first stores value(i) at each vector of a padded row.
template <class Value>
FORERUN_INLINE void fill_vectors(float* target, int size, Value value) {
  for (int i = 0; i < size; i += kLanes) store(target + i, value(i));
}

template <class Value>
FORERUN_INLINE void fill_each(float* target, int size, Value value) {
  for (int i = 0; i < size; ++i) target[i] = value(i);
}

template <class Body>
FORERUN_INLINE void each_index(int count, Body body) {
  for (int i = 0; i < count; ++i) body(i);
}

// Fills the target with runs of `length` values that lie `distance` apart in the source.
inline void copy_runs(float* target, int size, const float* source, int length, int distance) {
  for (int i = 0; i < size; i += length, source += distance) {
    std::memmove(target + i, source, length * sizeof(float));
  }
}

// A float sum across lanes depends on their number, so all such sums use 16 logical lanes.
constexpr int kLogicalLanes = 16;
constexpr int kLogicalParts = kLogicalLanes / kLanes;

// Adds the upper half of the logical lanes to the lower, until one is left.
FORERUN_INLINE float fold_lanes(const F32 (&parts)[kLogicalParts]) {
  typedef float Four __attribute__((vector_size(16)));
  Four fours[kLogicalLanes / 4];
  std::memcpy(fours, parts, sizeof fours);
  const Four last = (fours[0] + fours[2]) + (fours[1] + fours[3]);
  return (last[0] + last[2]) + (last[1] + last[3]);
}

// Returns the sum of term(index) for index in [begin, end), in one order on every instruction set.
// `term` returns a vector, and is called up to the next multiple of 16 past `end`.
template <class Term>
FORERUN_INLINE float ordered_sum(int begin, int end, Term term) {
  F32 parts[kLogicalParts] = {};
  for (int index = begin; index < end; index += kLogicalLanes) {
    FORERUN_UNROLL
    for (int part = 0; part < kLogicalParts; ++part) parts[part] += term(index + part * kLanes);
  }
  return fold_lanes(parts);
}

// Returns the sum over [0, size) of a row: each segment's ordered_sum, added in order.
template <class Term>
FORERUN_INLINE float row_sum(int size, Term term) {
  float total = 0;
  for (int first = 0; first < size; first += kSegmentValues) {
    total +=
        ordered_sum(first, size - first < kSegmentValues ? size : first + kSegmentValues, term);
  }
  return total;
}

FORERUN_INLINE float largest_lane(F32 values) {
  // Flipping the magnitude of negative floats makes their bits sort as integers do.
  const I32 bits = (I32)values;
  int32_t largest = max_lanes(bits ^ (bits >> 31 & 0x7fffffff));
  largest ^= largest >> 31 & 0x7fffffff;
  return load<float>(&largest);
}

// Loads two rows of signed bytes as a pair of int16 in each lane. A layer may overload this.
template <class Byte>
FORERUN_INLINE I32 load_i8_pairs(const Byte* first, const Byte* second) {
  return (I32)(((U32)load_i8(first) & 0xffff) | (U32)load_i8(second) << 16);
}

// Holds a Dot for each of some rows and vectors. A layer with matrix instructions specializes it.
template <int Bits, int Rows, int Vectors, class>
struct DotTile {
  Dot<Bits> dots[Rows][Vectors];

  // Adds one quad of each row, which is at activations(row). `step` counts the calls.
  template <class Activations, class Offset>
  FORERUN_INLINE void add(int step, const typename Dot<Bits>::Codes (&codes)[Vectors],
                          Activations activations, Offset offset) {
    FORERUN_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int row = i / Vectors, v = i % Vectors;
      if (step == 0) dots[row][v].start(offset(row));
      dots[row][v].add(step, codes[v], activations(row));
    }
  }
  FORERUN_INLINE I32 finish(int row, int v, I32 offset) const {
    return dots[row][v].finish(offset);
  }
};

// Calls body(n) with `count`, which is within 1..Most, as a compile-time constant.
template <int Most, class Body>
FORERUN_INLINE void with_constant(int count, Body&& body) {
  if (count == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace forerun::FORERUN_ISA
