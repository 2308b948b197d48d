// Defines how a thread waits for another that is already working.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "runtime/system.h"

namespace forerun {

// Spins for a few microseconds, then offers its core to other threads: with more threads than
// cores, the one that it waits for may need that core. A long wait sleeps.
class Backoff {
 public:
  void wait() {
    if (spins_ < kSpins) {
      if (++spins_ == kSpins) yielding_since_ = Clock::now();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    } else if (is_long()) {
      nap();
    } else {
      const Clock::time_point before = Clock::now();
      std::this_thread::yield();
      if (const Clock::time_point now = Clock::now(); now - before > kTimeSlice) displaced_ = now;
    }
  }

  // Says whether the wait has lasted longer than Python takes between two steps.
  bool is_long() const {
    return spins_ == kSpins && Clock::now() - yielding_since_ > std::chrono::milliseconds(2);
  }

  // Says whether a busy thread, perhaps of another program, has lately taken an offered core.
  static bool are_cores_shared() {
    return Clock::now() - displaced_.load() < std::chrono::milliseconds(100);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kSpins = 256;
  static constexpr std::chrono::microseconds kTimeSlice{500};  // less than any scheduler gives
  static inline std::atomic<Clock::time_point> displaced_{};
  int spins_ = 0;
  Clock::time_point yielding_since_;
};

}  // namespace forerun
