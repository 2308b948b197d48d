// Reads the scales of a lane's four channels in one unit, as kernels/unit_header.h does for a CPU.
#pragma once

#include "gpu/pieces.h"
#include "kernels/unit_layout.h"

namespace forerun::gpu {

using Scales = Array<float, kLaneChannels>;

template <class Piece, int Kind, bool HasMinimum, int Groups, int Shift>
struct UnitHeader {
  const Piece& piece;
  int start, g;

  // Returns a group's scales or, past those, the minima. With factors, they are the unit's.
  FORERUN_INLINE Scales scales(int which) const {
    Scales found;
    if constexpr (Kind == Header::kExponent) {
      const auto bytes = piece.template at<uint32_t>(start, 4 * g);
      unrolled<kLaneChannels>([&](int c) { found[c] = power_of_two(signed_byte(bytes, c)); });
    } else if constexpr (Kind == Header::kFp8) {
      const uint32_t bytes = row(which);
      const float of_tensor = piece.template at<float>(start, 0);
      unrolled<kLaneChannels>(
          [&](int c) { found[c] = e4m3_magnitude(signed_byte(bytes, c)) * of_tensor; });
    } else {
      const int stored = Kind == Header::kZero ? 0 : which;
      const auto halves = piece.template at<Array<uint16_t, kLaneChannels>>(
          start + 2 * stored * kPanelChannels, 8 * g);
      unrolled<kLaneChannels>([&](int c) {
        found[c] = from_half(halves[c]);
        if (which != stored) found[c] *= float(-signed_byte(row(0), c));
      });
    }
    if (Shift > 0) unrolled<kLaneChannels>([&](int c) { found[c] *= 1.0f / (1 << Shift); });
    return found;
  }

  // Returns a signed byte for each channel.
  FORERUN_INLINE uint32_t factors(int group, bool of_minimum = false) const {
    const int index = group * (1 + HasMinimum) + of_minimum;
    if (Kind == Header::kByteFactors) return row(index);
    constexpr uint32_t kMask = Kind == Header::kFlaggedFactors ? 7 : 15;
    const uint32_t nibbles = row(index / 2) >> index % 2 * 4 & kMask * kEachByte;
    return Kind >= Header::kOddFactors ? 2 * nibbles + kEachByte : nibbles;
  }

 private:
  FORERUN_INLINE uint32_t row(int index) const {
    constexpr int kScaleBytes = HeaderSizes<Kind, HasMinimum, Groups>::kScaleBytes;
    return piece.template in_row<uint32_t, Kind != Header::kFp8>(
        start + kScaleBytes + index * kPanelChannels, 4 * g);
  }
};

}  // namespace forerun::gpu
