// Takes the sums of a product through its segments of inputs. Each segment is summed from zero, and
// the segments are added in order, so that a GPU can give them to different warps.
#pragma once

#include "kernels/api.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// Says whether a segment ends after so many of a product's steps, such as blocks.
template <int SegmentSteps>
FORERUN_INLINE bool ends_segment(uint64_t done, uint64_t steps) {
  return done % SegmentSteps == 0 || done == steps;
}

// Calls body(a sum of the segment that is under way, its total in a PanelSums) for each.
template <int Rows, int Vectors, class Body>
FORERUN_INLINE void each_sum_of(F32 (&sums)[Rows][Vectors], float* totals, Body body) {
  FORERUN_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    body(sums[i / Vectors][i % Vectors],
         totals + i / Vectors * kPanelChannels + i % Vectors * kLanes);
  }
}

// These are such bodies.
constexpr auto kOpenSegment = [](F32& sum, float*) FORERUN_ALWAYS { sum = F32{}; };
constexpr auto kResumeSegment = [](F32& sum, float* total)
                                    FORERUN_ALWAYS { sum = load(total + kOpenSums); };
constexpr auto kSuspendSegment = [](F32& sum, float* total)
                                     FORERUN_ALWAYS { store(total + kOpenSums, sum); };
constexpr auto kCloseSegment = [](F32& sum, float* total) FORERUN_ALWAYS {
  store(total, load(total) + sum);
  sum = F32{};
};

// Closes the suspended segment of the first `Rows` rows.
template <int Rows>
FORERUN_INLINE void close_suspended(PanelSums& totals) {
  F32 sums[Rows][kPanelChannels / kLanes];
  each_sum_of(sums, totals[0], [](F32& sum, float* total) FORERUN_ALWAYS {
    kResumeSegment(sum, total), kCloseSegment(sum, total), kSuspendSegment(sum, total);
  });
}

}  // namespace forerun::FORERUN_ISA
