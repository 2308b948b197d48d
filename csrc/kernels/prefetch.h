// Software prefetch for weights, which are read once a step and in address order.
#pragma once

#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// A prefetch never faults, so this may run past the end of the weights.
template <int Bytes>
FORERUN_INLINE void prefetch_ahead(const uint8_t* reading) {
  asm("" : "+r"(reading));  // Or else GCC keeps each line's address in a variable of its own.
  FORERUN_UNROLL
  for (int line = 0; line < Bytes; line += kCacheLine) {
    __builtin_prefetch(reading + kPrefetchDistance + line);
  }
}

}  // namespace forerun::FORERUN_ISA
