// Defines the emulated device's threads. Each is a fiber, and all run on the caller's core.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gpu_layout.h"

namespace forerun::gpu {

constexpr int kMostResident = 16;  // blocks of a cooperative launch
constexpr size_t kStackBytes = 128 << 10, kAllStackBytes = kMostResident * kThreads * kStackBytes;

// Counts the times at which threads have ordered their memory, so that accesses can be compared.
using Time = uint64_t;

// A Meeting is a barrier. Its members' accesses before the time `ordered` precede their later ones.
struct Meeting {
  int arrived = 0, round = 0;
  Time ordered = 0;
};

struct Warp {
  Meeting meeting;
  // These have a half for even rounds and one for odd, since a lane may run one round ahead.
  int32_t words[2][kWarpLanes][6], products[2][16][8];
};

struct Region;

struct Block {
  int index;
  Region* shared;
  Meeting meeting;
  // Holds up to when each block's accesses precede this one's: for a thread that has acquired them,
  // and after the next barrier for all.
  Time acquired[kMostResident], known[kMostResident];
};

struct Thread {
  struct PendingCopy {
    void* target;
    const void* source;
  };

  void* stack;
  int index;
  uint32_t number;  // It counts through all blocks.
  Block* block;
  Warp* warp;
  const Meeting* awaited;
  int round;  // of that meeting
  bool has_ended;
  std::vector<PendingCopy> copies;  // that have not landed, the oldest first
  std::vector<size_t> groups;       // where each commit has ended among those
};

inline Thread* self;  // It is null on the host.
inline Time now = 1;

// Ends the launch, which then returns the message.
[[noreturn]] inline void fail(const std::string& message);

}  // namespace forerun::gpu
