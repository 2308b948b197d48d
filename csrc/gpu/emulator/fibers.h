// Switches between fibers. The C library's way makes a system call each time, which is too slow.
#pragma once

#include "gpu/emulator/threads.h"

namespace forerun::gpu {

// Each version pushes the registers that a callee must keep, and pops those of the other stack.
#if defined(__x86_64__)
constexpr int kSavedWords = 8, kReturnWord = 6;
#define FORERUN_SWITCH                                                      \
  "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n" \
  "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"                                     \
  "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n ret\n"
#elif defined(__aarch64__)
constexpr int kSavedWords = 20, kReturnWord = 11;
#define FORERUN_PAIRS(op)                                                             \
  op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op     \
     " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op \
     " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n" op \
     " d14, d15, [sp, 144]\n"
#define FORERUN_SWITCH \
  "sub sp, sp, 160\n" FORERUN_PAIRS("stp") "mov x9, sp\n str x9, [x0]\n mov sp, " \
                                           "x1\n" FORERUN_PAIRS("ldp") "add sp, sp, 160\n ret\n"
#else
#error "The emulated device needs a 64-bit x86 or Arm CPU."
#endif
asm(".text\n .p2align 4\n forerun_switch_stacks:\n" FORERUN_SWITCH);

// Saves the stack pointer in `from`, and goes on where `to` was saved.
__attribute__((visibility("hidden"))) void switch_stacks(void** from,
                                                         void* to) asm("forerun_switch_stacks");

// Returns a stack pointer from which switch_stacks() calls `entry`.
inline void* new_stack(uint8_t* top, void (*entry)()) {
  void** saved = reinterpret_cast<void**>(top) - kSavedWords;
  saved[kReturnWord] = reinterpret_cast<void*>(entry);
  return saved;
}

}  // namespace forerun::gpu
