// Defines the emulated device's memory, which checks every access of a kernel.
//
// An access must lie within an allocation, and be aligned. Memory that nothing has written reads as
// NaN. Each word remembers its last write and its last read, and an access that conflicts with one
// of those, with no barrier between them, is a race whichever came first in this run.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <list>

#include "gpu/emulator/threads.h"

namespace forerun::gpu {

// Returns address space that takes memory only as it is used, or null.
inline uint8_t* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<uint8_t*>(start);
}

struct Access {
  Time time : 36;
  uint64_t thread : 24, bytes : 4;  // The thread counts through all blocks.
};

struct History {
  Access written, read;
};

struct Region {
  static constexpr size_t kPage = 4096;
  size_t size;       // Shared memory shrinks to what a launch asks for.
  bool is_constant;  // Kernels only read it, so it needs no history.
  const size_t padded = (size / kPage + 1) * kPage;
  uint8_t* const start = reserve(reserved());
  std::vector<bool> is_poisoned = std::vector<bool>(size / kPage + 1);  // by page
  Time fresh = 0;  // Accesses before this are of an earlier launch, or of another block's memory.

  Region(size_t bytes, bool constant) : size(bytes), is_constant(constant) {}
  Region(const Region&) = delete;
  ~Region() { munmap(start, reserved()); }

  size_t reserved() const { return padded * (is_constant ? 1 : 1 + sizeof(History) / 4); }
  History* history() const { return reinterpret_cast<History*>(start + padded); }
  bool holds(const void* place, size_t bytes) const {
    const size_t offset = uintptr_t(place) - uintptr_t(start);
    return offset < size && bytes <= size - offset;
  }
};

inline std::list<Region> allocations;
inline Region* stacks;  // of all threads
inline bool seeks_races = true;

inline Region* allocation_of(const void* place, size_t bytes) {
  for (Region& region : allocations) {
    if (region.holds(place, bytes)) return &region;
  }
  return nullptr;
}

inline void poison(Region& region, size_t offset, size_t bytes) {
  for (size_t page = offset / Region::kPage; page * Region::kPage < offset + bytes; ++page) {
    if (region.is_poisoned[page]) continue;
    std::memset(region.start + page * Region::kPage, 0xff, Region::kPage);
    region.is_poisoned[page] = true;
  }
}

inline bool precedes(Access earlier, Access own) {
  const Block& block = *self->block;
  const uint32_t other = earlier.thread / kThreads;
  if (other != uint32_t(block.index)) {
    return other < kMostResident && earlier.time < block.known[other];
  }
  return earlier.time < block.meeting.ordered || earlier.thread == own.thread ||
         (earlier.thread / kWarpLanes == own.thread / kWarpLanes &&
          earlier.time < self->warp->meeting.ordered);
}

template <bool Writes>
void record(Region& region, size_t offset, size_t bytes) {
  Access own = {now, uint64_t(self->block->index * kThreads + self->index), 15};
  if (bytes < 4) own.bytes = ((1u << bytes) - 1) << offset % 4;
  const auto races = [&](Access earlier) {
    return earlier.time >= region.fresh && (earlier.bytes & own.bytes) && !precedes(earlier, own);
  };
  for (size_t word = offset / 4; word * 4 < offset + bytes; ++word) {
    History& history = region.history()[word];
    if ((races(history.written) || (Writes && races(history.read))) && seeks_races) {
      fail(std::string("a race in ") + (&region == self->block->shared ? "shared" : "global") +
           " memory, at byte " + std::to_string(4 * word));
    }
    (Writes ? history.written : history.read) = own;
  }
}

// Says whether an address is one of this library's own constants.
inline bool is_own_constant(const void* place) {
  Dl_info found, own;
  return dladdr(place, &found) && dladdr(&allocations, &own) && found.dli_fbase == own.dli_fbase;
}

// Checks an access that a kernel is about to make.
template <bool Writes>
inline void check(const void* place, size_t bytes, size_t alignment) {
  if (stacks->holds(place, 1)) return;
  Region* region = self->block->shared;
  if (!region->holds(place, bytes) && !(region = allocation_of(place, bytes))) {
    if (!Writes && is_own_constant(place)) return;
    fail(Writes ? "a write out of bounds" : "a read out of bounds");
  }
  if (uintptr_t(place) & (alignment - 1)) fail("an access that is not aligned");
  if (Writes && region->is_constant) fail("a write to constant memory");
  const size_t offset = static_cast<const uint8_t*>(place) - region->start;
  poison(*region, offset, bytes);
  if (!region->is_constant) record<Writes>(*region, offset, bytes);
}

}  // namespace forerun::gpu

// The kernels are compiled for ThreadSanitizer, which calls these before each access through a
// pointer. They stand in for its own library, which knows nothing of fibers or of warps.
#define FORERUN_HOOKS(kind, writes)                       \
  FORERUN_SIZED_HOOKS(kind, writes, 1)                    \
  FORERUN_SIZED_HOOKS(kind, writes, 2)                    \
  FORERUN_SIZED_HOOKS(kind, writes, 4)                    \
  FORERUN_SIZED_HOOKS(kind, writes, 8)                    \
  FORERUN_SIZED_HOOKS(kind, writes, 16)                   \
  void __tsan_##kind##_range(void* place, size_t bytes) { \
    forerun::gpu::check<writes>(place, bytes, 1);         \
  }
#define FORERUN_SIZED_HOOKS(kind, writes, bytes)                      \
  void __tsan_##kind##bytes(void* place) {                            \
    forerun::gpu::check<writes>(place, bytes, bytes < 4 ? bytes : 4); \
  }                                                                   \
  void __tsan_unaligned_##kind##bytes(void* place) { forerun::gpu::check<writes>(place, bytes, 1); }

extern "C" {
FORERUN_HOOKS(read, false)
FORERUN_HOOKS(write, true)
void* __tsan_memmove(void* target, const void* source, size_t bytes) {
  __tsan_read_range(const_cast<void*>(source), bytes), __tsan_write_range(target, bytes);
  return std::memmove(target, source, bytes);
}
void* __tsan_memcpy(void* target, const void* source, size_t bytes) {
  return __tsan_memmove(target, source, bytes);
}
void* __tsan_memset(void* target, int value, size_t bytes) {
  __tsan_write_range(target, bytes);
  return std::memset(target, value, bytes);
}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
