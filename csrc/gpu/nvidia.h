// Holds every instruction of the kernels that plain C++ cannot say. emulator/instructions.h has the
// same names.
#pragma once

#include <cstdint>

#define FORERUN_ALWAYS __attribute__((always_inline))
#define FORERUN_INLINE __forceinline__
#define FORERUN_HOT __forceinline__
#define FORERUN_NO_UNROLL _Pragma("unroll 1")
#define FORERUN_UNROLL _Pragma("unroll")
// Begins a kernel of which so many blocks are to fit the registers of a multiprocessor.
#define FORERUN_KERNEL(blocks) extern "C" __global__ __launch_bounds__(kThreads, blocks) void
#define FORERUN_ARGUMENT const __grid_constant__  // A reference to it then makes no copy.

extern __shared__ __align__(128) uint8_t shared_bytes[];

namespace forerun::gpu {

// If the compiler knew these for constants, it would take all that each op derives from them out of
// the step's loop, and keep it in registers through all the others.
FORERUN_INLINE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < kThreads);
  return index;
}
FORERUN_INLINE int block_index() {
  int index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}
FORERUN_INLINE int num_blocks() {
  int count;
  asm volatile("mov.u32 %0, %%nctaid.x;" : "=r"(count));
  return count;
}
FORERUN_INLINE uint8_t* shared_memory() { return shared_bytes; }
FORERUN_INLINE int64_t nanoseconds() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Both need an address that is aligned for the type.
template <class Value = float>
FORERUN_INLINE Value load(const void* source) {
  return *static_cast<const Value*>(source);
}
template <class Value>
FORERUN_INLINE void store(void* target, const Value& value) {
  *static_cast<Value*>(target) = value;
}
FORERUN_INLINE void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line)));
}

FORERUN_INLINE void sync_warp() { __syncwarp(); }
FORERUN_INLINE void sync_block() { __syncthreads(); }

// Returns the value of the lane whose index differs by the bits of `mask`. All lanes must call it.
template <class Value>
FORERUN_INLINE Value exchange(Value value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// Starts to copy 16 bytes from global to shared memory, `Offset` bytes on in both. A thread's
// copies since its last commit are a group, and it sees a group once it has waited until at most
// `Pending` newer ones are left.
template <int Offset = 0>
FORERUN_INLINE void copy_async(void* target, const void* source) {
  const uint32_t shared = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0 + %2], [%1 + %2], 16;" ::"r"(shared),
               "l"(__cvta_generic_to_global(source)), "n"(Offset)
               : "memory");
}
FORERUN_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
FORERUN_INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// barrier.h argues that these order all that blocks share.
FORERUN_INLINE void add_release(uint32_t* counter) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
FORERUN_INLINE uint32_t load_acquire(const uint32_t* counter) {
  uint32_t seen;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  return seen;
}
FORERUN_INLINE void set_bits(uint32_t* counter, uint32_t bits) { atomicOr(counter, bits); }

// Multiplies 16 x 32 signed bytes with 32 x 8, and adds `start`. Lane 4g + t gives the inputs
// 4t..4t+3 of row g in a[0], of row g + 8 in a[1], and of column g in b[0]. The other words are the
// same, 16 inputs on. It gets rows g and g + 8, each for the columns 2t and 2t + 1.
FORERUN_INLINE void multiply_32(const uint32_t (&a)[4], const uint32_t (&b)[2], int start,
                                int (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%10,%10,%10};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(start));
}
// Does the same for 16 inputs.
FORERUN_INLINE void multiply_16(const uint32_t (&a)[2], uint32_t b, int start, int (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%7,%7,%7,%7};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(b), "r"(start));
}

// Adds the products of two int16 with the two low, signed bytes of `bytes`.
FORERUN_INLINE int dot_pair(int pair, uint32_t bytes, int sum) {
  asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
  return sum;
}
// Returns the four of eight bytes that the low nibbles of `choice` name. Each is below 8.
FORERUN_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

// Returns one of a word's bytes, as a signed number. A selector's top bit spreads the byte's sign.
FORERUN_INLINE int signed_byte(uint32_t word, int index) {
  int value;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(value) : "r"(word), "r"(0x8880 + 0x1111 * index));
  return value;
}
FORERUN_INLINE uint32_t rotate_right(uint32_t word, uint32_t bits) {
  return __funnelshift_r(word, word, bits);
}

FORERUN_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
FORERUN_INLINE float square_root(float value) { return __fsqrt_rn(value); }
FORERUN_INLINE float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
FORERUN_INLINE uint16_t to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace forerun::gpu
