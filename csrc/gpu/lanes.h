// Defines for a GPU what simd/vector.h does for a CPU. A thread is a vector of one lane, and the
// threads of a block share each loop.
#pragma once

#include <cstring>

#include "gpu_layout.h"
#include "kernels/api.h"

#ifdef __CUDACC__
#include "gpu/nvidia.h"
#else
#include "gpu/emulator/instructions.h"
#endif

namespace forerun::gpu {

using F32 = float;
using I32 = int32_t;
using U32 = uint32_t;
constexpr int kLogicalLanes = 16;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

FORERUN_INLINE int warp_index() { return uint32_t(thread_index()) / kWarpLanes; }
FORERUN_INLINE int lane_index() { return uint32_t(thread_index()) % kWarpLanes; }

// An Array is a few values that one or two instructions load.
template <class Item, int Size>
struct alignas(lesser<int>(16, sizeof(Item) * Size)) Array {
  Item items[Size];

  FORERUN_INLINE Item& operator[](int index) { return items[index]; }
  FORERUN_INLINE const Item& operator[](int index) const { return items[index]; }
};

template <class To, class From>
FORERUN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FORERUN_INLINE float splat(float value) { return value; }
FORERUN_INLINE float to_float(int32_t value) { return float(value); }

// Calls body(0), body(1) and so on, in straight code in which each index is a constant.
template <int Count, class Body>
FORERUN_INLINE void unrolled(Body body) {
  FORERUN_UNROLL
  for (int i = 0; i < Count; ++i) body(i);
}

// Calls use(i, read(i)) for i = first, first + step and so on below `end`. It makes `Batch` reads
// before it uses any, so that their waits for memory overlap.
template <int Batch, class Read, class Use>
FORERUN_INLINE void in_batches(int first, int end, int step, Read read, Use use) {
  FORERUN_NO_UNROLL
  for (; first < end; first += Batch * step) {
    decltype(read(0)) items[Batch];
    unrolled<Batch>([&](int i) { items[i] = read(lesser(first + i * step, end - 1)); });
    unrolled<Batch>([&](int i) {
      if (first + i * step < end) use(first + i * step, items[i]);
    });
  }
}

template <class Value>
FORERUN_INLINE void fill_each(float* target, int size, Value value) {
  in_batches<8>(thread_index(), size, kThreads, value,
                [&](int i, float each) { target[i] = each; });
}

template <class Value>
FORERUN_INLINE void fill_vectors(float* target, int size, Value value) {
  fill_each(target, size, value);
}

template <class Body>
FORERUN_INLINE void each_index(int count, Body body) {
  FORERUN_NO_UNROLL
  for (int i = thread_index(); i < count; i += kThreads) body(i);
}

FORERUN_INLINE void copy_runs(float* target, int size, const float* source, int length,
                              int distance) {
  fill_each(target, size, [&](int i) { return source[i / length * distance + i % length]; });
}

// Returns the sum over each `Lanes` neighbours, by the tree of simd/vector.h's ordered_sum.
template <int Lanes, class Value>
FORERUN_INLINE Value sum_over(Value value) {
  FORERUN_UNROLL
  for (int half = Lanes / 2; half > 0; half /= 2) value += exchange(value, half);
  return value;
}

template <int Lanes, class Value>
FORERUN_INLINE Value largest_over(Value value) {
  FORERUN_UNROLL
  for (int half = Lanes / 2; half > 0; half /= 2) value = greater(value, exchange(value, half));
  return value;
}

}  // namespace forerun::gpu
