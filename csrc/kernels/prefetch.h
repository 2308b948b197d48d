// Defines software prefetch for weights, which are read once a step and in address order.
#pragma once

#include "kernels/api.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// Returns how many bytes ahead to prefetch. A product that waits for memory does best with few
// lines in flight. One that is busy with more rows has few runs and slack, and looks further ahead.
constexpr int prefetch_distance(int rows) {
  return 2 * rows <= kRuns ? kPrefetchDistance : greater(kPrefetchDistance, 2048);
}

// Prefetches lines [first, end) from `ahead`. That never faults, so they may lie past the weights.
FORERUN_INLINE void prefetch_lines(const uint8_t* ahead, int first, int end) {
  FORERUN_UNROLL
  for (int line = first; line < end; ++line)
    __builtin_prefetch(ahead + line * kCacheLine, 0, kPrefetchLocality);
}

}  // namespace forerun::FORERUN_ISA
