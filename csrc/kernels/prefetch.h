// Defines how products walk over rows and prefetch weights, which are read in address order.
#pragma once

#include "kernels/api.h"
#include "runtime/cpu_features.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// Says whether blocks are read as one run, and prefetched into the first cache level. With AVX-512,
// Zen 5 decodes K-quants a third faster so, while Zen 4 loses a quarter by such prefetches.
FORERUN_INLINE bool reads_one_run() { return kLanes == 16 && kIsZen5; }

// Returns how many bytes ahead to prefetch. A product that waits for memory does best with few
// lines in flight. One that is busy with more rows has few runs and slack, and looks further ahead.
constexpr int prefetch_distance(int rows) {
  return 2 * rows <= kRuns ? kPrefetchDistance : greater(kPrefetchDistance, 2048);
}

// Prefetches lines [first, end) from `ahead`. That never faults, so they may lie past the weights.
FORERUN_INLINE void prefetch_lines(const uint8_t* ahead, int first, int end) {
  FORERUN_UNROLL
  for (int line = first; line < end; ++line) {
    if (reads_one_run()) {
      __builtin_prefetch(ahead + line * kCacheLine, 0, 3);
    } else {
      __builtin_prefetch(ahead + line * kCacheLine, 0, kPrefetchLocality);
    }
  }
}

// Prefetches a line that is not needed soon, into the second cache level.
FORERUN_INLINE void prefetch_far(const void* line) { __builtin_prefetch(line, 0, 2); }

// Asks for all lines of some bytes at once. Stores would wait in turn for each line that another
// core has read.
template <bool ToWrite = false>
FORERUN_INLINE void prefetch_bytes(const void* first, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const uint8_t*>(first) + at, ToWrite);
  }
}

// Prefetches a run of weights evenly over a known number of calls, while others are multiplied.
struct Prefetcher {
  const uint8_t* next;
  int64_t stride;

  Prefetcher(const uint8_t* first, int64_t bytes, int64_t calls)
      : next(first), stride(divide_up(bytes, calls)) {}
  FORERUN_INLINE void advance() {
    prefetch_far(next);
    next += stride;
  }
};

// Cuts `rows` rows into nearly equal groups of at most `Most`, and calls body(first, size) for
// each. The size is a compile-time constant.
template <int Most, class Body>
FORERUN_INLINE void each_group(int rows, Body body) {
  for (int first = 0, left = int(divide_up(rows, Most)); left > 0; --left) {
    const int size = int(divide_up(rows - first, left));
    with_constant<Most>(size, [&](auto constant) { body(first, constant); });
    first += size;
  }
}

}  // namespace forerun::FORERUN_ISA
