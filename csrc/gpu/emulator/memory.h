// Defines the emulated device's memory, which checks every access of a kernel.
//
// An access must lie within an allocation, and be aligned. Memory that nothing has written reads as
// NaN. Each 16 bytes remember their last write and their last read, and an access that conflicts
// with one of those, with no barrier between them, is a race whichever came first in this run.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <list>

#include "gpu/emulator/instructions.h"
#include "gpu/emulator/threads.h"

namespace forerun::gpu {

// Returns address space that takes memory only as it is used, or null.
inline uint8_t* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<uint8_t*>(start);
}

constexpr size_t kGranule = 16;  // bytes that share a history

struct Access {
  Time time;
  uint32_t thread, bytes;  // The thread's number, and a bit for each byte.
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
  std::vector<char> is_poisoned = std::vector<char>(size / kPage + 1);  // by page
  Time fresh = 0;  // Accesses before this are of an earlier launch, or of another block's memory.

  Region(size_t bytes, bool constant) : size(bytes), is_constant(constant) {}
  Region(const Region&) = delete;
  ~Region() { munmap(start, reserved()); }

  size_t reserved() const { return padded * (is_constant ? 1 : 1 + sizeof(History) / kGranule); }
  History* history() const { return reinterpret_cast<History*>(start + padded); }
  bool holds(const void* place, size_t bytes) const {
    const size_t offset = uintptr_t(place) - uintptr_t(start);
    return offset < size && bytes <= size - offset;
  }
};

inline std::list<Region> allocations;
inline Region* last_found;  // among those
inline uint8_t* const stacks = reserve(kAllStackBytes);
inline bool seeks_races = true;

inline Region* allocation_of(const void* place, size_t bytes) {
  if (last_found && last_found->holds(place, bytes)) return last_found;
  for (Region& region : allocations) {
    if (region.holds(place, bytes)) return last_found = &region;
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

FORERUN_ALWAYS inline bool precedes(const Access& earlier, const Access& own) {
  const Block& block = *self->block;
  const uint32_t other = earlier.thread / kThreads;
  if (other != uint32_t(block.index)) {
    return other < kMostResident && earlier.time < block.known[other];
  }
  return earlier.time < block.meeting.ordered || earlier.thread == own.thread ||
         (earlier.thread / kWarpLanes == own.thread / kWarpLanes &&
          earlier.time < self->warp->meeting.ordered);
}

[[noreturn]] __attribute__((cold)) inline void fail_at(const char* fault, const void* place) {
  const Region* shared = self->block->shared;
  const Region* region = shared->holds(place, 1) ? shared : allocation_of(place, 1);
  if (!region) fail(fault);
  fail(fault + std::string(region == shared ? " in shared" : " in global") + " memory, at byte " +
       std::to_string(static_cast<const uint8_t*>(place) - region->start));
}

// Records an access to some bytes of one granule.
template <bool Writes>
FORERUN_ALWAYS inline void record(Region& region, size_t offset, size_t bytes) {
  if (!region.is_poisoned[offset / Region::kPage]) poison(region, offset, bytes);
  if (region.is_constant) return;
  const Access own = {now, self->number, ((1u << bytes) - 1) << offset % kGranule};
  const auto races = [&](const Access& earlier) FORERUN_ALWAYS {
    return (earlier.bytes & own.bytes) && earlier.time >= region.fresh && !precedes(earlier, own);
  };
  History& history = region.history()[offset / kGranule];
  if ((races(history.written) || (Writes && races(history.read))) && seeks_races) {
    fail_at("a race", region.start + offset);
  }
  (Writes ? history.written : history.read) = own;
}

// Says whether an address is one of this library's own constants.
inline bool is_own_constant(const void* place) {
  Dl_info found, own;
  return dladdr(place, &found) && dladdr(&allocations, &own) && found.dli_fbase == own.dli_fbase;
}

// Checks an access that a kernel is about to make.
template <bool Writes>
FORERUN_ALWAYS inline void check(const void* place, size_t bytes, size_t alignment) {
  if (uintptr_t(place) - uintptr_t(stacks) < kAllStackBytes) return;
  Region* region = self->block->shared;
  if (!region->holds(place, bytes) && !(region = allocation_of(place, bytes))) {
    if (!Writes && is_own_constant(place)) return;
    fail_at(Writes ? "a write out of bounds" : "a read out of bounds", place);
  }
  if (uintptr_t(place) & (alignment - 1)) misaligned(place);
  if (Writes && region->is_constant) fail_at("a write to a constant", place);
  size_t offset = static_cast<const uint8_t*>(place) - region->start;
  if (bytes == alignment) return record<Writes>(*region, offset, bytes);
  for (const size_t end = offset + bytes; offset < end; offset = (offset | (kGranule - 1)) + 1) {
    record<Writes>(*region, offset, std::min(end - offset, kGranule - offset % kGranule));
  }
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
