// Reads the scales of one unit of a panel. `Header` in layout.py lists the kinds.
#pragma once

#include "kernels/integer_tile.h"
#include "kernels/unit_layout.h"

namespace forerun::FORERUN_ISA {

// integer_tile.h says what each function returns. All scales are divided by 2 ** Shift.
template <int Kind, bool HasMinimum, int Groups, int Shift>
struct UnitHeader : HeaderSizes<Kind, HasMinimum, Groups> {
  using HeaderSizes<Kind, HasMinimum, Groups>::kScaleBytes;
  const uint8_t* start;

  FORERUN_INLINE F32 scale(int which, int vector) const {
    if constexpr (Shift > 0) return stored_scale(which, vector) * (1.0f / (1 << Shift));
    return stored_scale(which, vector);
  }
  FORERUN_INLINE I32 factor(int64_t group, int vector, bool of_minimum = false) const {
    const int64_t index = group * (1 + HasMinimum) + of_minimum;
    if constexpr (Kind == Header::kByteFactors) return bytes(index, vector);
    constexpr int kMask = Kind == Header::kFlaggedFactors ? 7 : 15;
    const I32 nibbles = bytes(index >> 1, vector) >> int(index & 1) * 4 & kMask;
    return Kind >= Header::kOddFactors ? nibbles + nibbles + 1 : nibbles;
  }
  FORERUN_INLINE I32 multiplier(int64_t group, int vector) const {
    return kSumsPairs ? factor_pair(group, group, vector, false) : factor(group, vector);
  }
  FORERUN_INLINE I32 minima(int64_t pair, int vector) const {
    return factor_pair(2 * pair, 2 * pair + 1, vector, true);
  }

 private:
  FORERUN_INLINE const uint8_t* row_at(int64_t row, int vector) const {
    return start + kScaleBytes + row * kPanelChannels + vector * kLanes;
  }
  FORERUN_INLINE I32 bytes(int64_t row, int vector) const { return load_i8(row_at(row, vector)); }
  // Returns the factors of two groups as a pair of int16.
  FORERUN_INLINE I32 factor_pair(int64_t first, int64_t second, int vector, bool of_minimum) const {
    if constexpr (Kind == Header::kByteFactors) {
      return load_i8_pairs(row_at(first * (1 + HasMinimum) + of_minimum, vector),
                           row_at(second * (1 + HasMinimum) + of_minimum, vector));
    }
    return factor(first, vector, of_minimum) | factor(second, vector, of_minimum) << 16;
  }
  FORERUN_INLINE F32 stored_scale(int which, int vector) const {
    if constexpr (Kind == Header::kExponent) {
      return power_of_two(load_i8(start + vector * kLanes));
    } else if constexpr (Kind == Header::kFp8) {
      return e4m3_magnitude(bytes(which, vector)) * load<float>(start);
    } else if constexpr (Kind == Header::kZero) {
      const F32 scale = load_f16(start + 2 * vector * kLanes);
      return which ? scale * to_float(-bytes(0, vector)) : scale;
    } else {
      return load_f16(start + 2 * (which * kPanelChannels + vector * kLanes));
    }
  }
};

}  // namespace forerun::FORERUN_ISA
