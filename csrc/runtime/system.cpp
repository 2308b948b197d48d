#include "runtime/system.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <thread>
#endif

namespace forerun {

constexpr int kNapMicroseconds = 50;

#if defined(_WIN32)
void will_need(const uint8_t* begin, const uint8_t* end) {
  WIN32_MEMORY_RANGE_ENTRY range = {const_cast<uint8_t*>(begin), size_t(end - begin)};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

// Sleep() lasts until the system's next tick, up to 16 ms, so this waits for a precise timer.
void nap() {
  const HANDLE timer = CreateWaitableTimerExW(
      nullptr, nullptr, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_MODIFY_STATE | SYNCHRONIZE);
  LARGE_INTEGER due;
  due.QuadPart = -10 * kNapMicroseconds;  // A negative time is relative, in units of 100 ns.
  if (timer && SetWaitableTimer(timer, &due, 0, nullptr, nullptr, false)) {
    WaitForSingleObject(timer, INFINITE);
  } else {
    SwitchToThread();
  }
  if (timer) CloseHandle(timer);
}

int64_t process_id() { return GetCurrentProcessId(); }
#else
// Linux reads no more than a disk's read-ahead size for one call, so this asks in pieces.
void will_need(const uint8_t* begin, const uint8_t* end) {
  constexpr uintptr_t kPiece = 128 << 10;
  const uintptr_t page = uintptr_t(getpagesize());
  const uintptr_t last = reinterpret_cast<uintptr_t>(end);
  for (uintptr_t at = reinterpret_cast<uintptr_t>(begin) / page * page; at < last; at += kPiece) {
    madvise(reinterpret_cast<void*>(at), last - at < kPiece ? last - at : kPiece, MADV_WILLNEED);
  }
}

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(kNapMicroseconds)); }

int64_t process_id() { return getpid(); }
#endif

}  // namespace forerun
