// Tells the system which parts of a mapped file are about to be read.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace forerun {

// Starts to read [begin, end) from disk, and does not wait. Linux reads no more than a disk's
// read-ahead size for one call, so it asks in pieces.
static inline void will_need(const uint8_t* begin, const uint8_t* end) {
  constexpr uintptr_t kPiece = 128 << 10;
  const uintptr_t page = uintptr_t(getpagesize());
  const uintptr_t last = reinterpret_cast<uintptr_t>(end);
  for (uintptr_t at = reinterpret_cast<uintptr_t>(begin) / page * page; at < last; at += kPiece) {
    madvise(reinterpret_cast<void*>(at), last - at < kPiece ? last - at : kPiece, MADV_WILLNEED);
  }
}

}  // namespace forerun
