// Declares for the emulated device what gpu/nvidia.h does for a card.
#pragma once

#include <cstdint>

#define FORERUN_ALWAYS __attribute__((always_inline))
#define FORERUN_INLINE inline
#define FORERUN_NO_UNROLL
#define FORERUN_UNROLL
#define FORERUN_EXPORT extern "C" __attribute__((visibility("default")))
#define FORERUN_KERNEL(blocks) FORERUN_EXPORT void
#define FORERUN_ARGUMENT const
// Inlined, a lambda has its captures in registers, where the sanitizer does not check them.
#define FORERUN_HOT __attribute__((flatten, noinline))

namespace forerun::gpu {

// A Site is where a kernel waits or orders memory. A test can have one left out, to see it missed.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

__attribute__((const)) int thread_index();
__attribute__((const)) int block_index();
__attribute__((const)) int num_blocks();
__attribute__((const)) uint8_t* shared_memory();
int64_t nanoseconds();

[[noreturn]] void misaligned(const void* place);
// The sanitizer would check a wide read word by word, which takes four times as long.
using Wide = uint32_t __attribute__((vector_size(16)));
Wide read_wide(const void* source);
template <class Value = float>
FORERUN_INLINE Value load(const void* source) {
  if (uintptr_t(source) % alignof(Value)) misaligned(source);
  if constexpr (alignof(Value) < sizeof(Wide)) return *static_cast<const Value*>(source);
  Value value;
  FORERUN_UNROLL
  for (unsigned i = 0; i < sizeof value / sizeof(Wide); ++i) {
    reinterpret_cast<Wide*>(&value)[i] = read_wide(static_cast<const Wide*>(source) + i);
  }
  return value;
}
template <class Value>
FORERUN_INLINE void store(void* target, const Value& value) {
  if (uintptr_t(target) % alignof(Value)) misaligned(target);
  *static_cast<Value*>(target) = value;
}
inline void prefetch(const void*) {}

void sync_warp(Site = Site::here());
void sync_block(Site = Site::here());
int32_t exchange(int32_t value, int mask);
float exchange(float value, int mask);

void start_copy(void* target, const void* source);
template <int Offset = 0>
void copy_async(void* target, const void* source) {
  start_copy(static_cast<uint8_t*>(target) + Offset, static_cast<const uint8_t*>(source) + Offset);
}
void commit_copies(Site = Site::here());
void land_copies(int pending, Site);
template <int Pending>
void wait_copies(Site site = Site::here()) {
  land_copies(Pending, site);
}

void add_release(uint32_t* counter, Site = Site::here());
uint32_t load_acquire(const uint32_t* counter, Site = Site::here());
void set_bits(uint32_t* counter, uint32_t bits);

void multiply_32(const uint32_t (&a)[4], const uint32_t (&b)[2], int start, int (&sums)[4]);
inline void multiply_16(const uint32_t (&a)[2], uint32_t b, int start, int (&sums)[4]) {
  multiply_32({a[0], a[1], 0, 0}, {b, 0}, start, sums);
}

inline int dot_pair(int pair, uint32_t bytes, int sum) {
  return sum + int16_t(pair) * int8_t(bytes) + (pair >> 16) * int8_t(bytes >> 8);
}
inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  }
  return picked;
}

inline int signed_byte(uint32_t word, int index) { return int8_t(word >> 8 * index); }
inline uint32_t rotate_right(uint32_t word, uint32_t bits) {
  return word >> (bits & 31) | word << (-bits & 31);
}

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float square_root(float value) { return __builtin_sqrtf(value); }
__attribute__((const)) float from_half(uint16_t bits);
__attribute__((const)) uint16_t to_half(float value);

}  // namespace forerun::gpu
