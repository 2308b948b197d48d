// Runs the threads of a launch. Warps take turns in a shuffled order, each for a random while, and
// a warp's lanes run one after another from one meeting to the next.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "gpu/emulator/fibers.h"
#include "gpu/emulator/memory.h"

namespace forerun::gpu {

using Kernel = void (*)(Launch);

struct Grid {
  Kernel kernel;
  Launch launch;
  int blocks;
  Time released[kMostResident];  // up to when each block has released its accesses
  std::string fault;
};

inline Grid grid;
inline void* scheduler;  // its stack pointer, while a thread runs
inline std::minstd_rand shuffling;

inline void yield() { switch_stacks(&self->stack, scheduler); }

inline void fail(const std::string& message) {
  grid.fault = message + ", in thread " + std::to_string(self->index) + " of block " +
               std::to_string(self->block->index);
  for (;;) yield();
}

// Waits until `members` threads have come. The last of them calls `complete` first.
template <class Complete>
void meet(Meeting& meeting, int members, Complete complete) {
  if (++meeting.arrived == members) {
    complete();
    meeting.arrived = 0, ++meeting.round;
    return;
  }
  self->awaited = &meeting, self->round = meeting.round;
  yield();
}

inline void run_thread() {
  grid.kernel(Launch(grid.launch));
  self->has_ended = true;
  yield();
}

// Runs each lane that can run, once, and says whether there was any.
inline bool advance(Thread* lanes, int& running) {
  bool has_run = false;
  const int turn = shuffling() % kWarpLanes;
  for (int lane = 0; lane < kWarpLanes && grid.fault.empty(); ++lane) {
    self = lanes + (lane ^ turn);
    if (self->has_ended || (self->awaited && self->awaited->round == self->round)) continue;
    self->awaited = nullptr, has_run = true;
    switch_stacks(&scheduler, self->stack);
    running -= self->has_ended;
  }
  return has_run;
}

// Runs some of the grid's blocks side by side, until they end or one fails.
inline void run_blocks(const int* indices, int count, size_t shared_bytes) {
  static std::vector<Thread> threads(kMostResident * kThreads);
  static std::vector<Warp> warps(kMostResident * kWarps);
  static Region all_stacks(threads.size() * kStackBytes, true);
  static std::deque<Region> memories;
  stacks = &all_stacks;
  Block blocks[kMostResident];
  while (int(memories.size()) < count) memories.emplace_back(kMostSharedBytes, false);
  for (int i = 0; i < count; ++i) {
    Region& shared = memories[i];
    shared.size = shared_bytes, shared.fresh = ++now;
    shared.is_poisoned.assign(shared.is_poisoned.size(), false);
    blocks[i] = {indices[i], &shared, {}, {}, {}};
  }
  for (int i = 0; i < count * kThreads; ++i) {
    Thread& thread = threads[i];
    // Stacks that all began at a page's end would fall into the same sets of the cache.
    thread.stack = new_stack(stacks->start + (i + 1) * kStackBytes - i % 61 * 64, run_thread);
    thread.index = i % kThreads, thread.block = blocks + i / kThreads;
    thread.warp = &warps[i / kWarpLanes], thread.warp->meeting = {};
    thread.awaited = nullptr, thread.has_ended = false;
    thread.copies.clear(), thread.groups.clear();
  }
  std::vector<int> order(count * kWarps);
  std::iota(order.begin(), order.end(), 0);
  for (int running = count * kThreads; running && grid.fault.empty();) {
    std::shuffle(order.begin(), order.end(), shuffling);
    bool has_run = false;
    for (int warp : order) {
      int turns = 1 << shuffling() % 8;
      for (; turns && advance(&threads[warp * kWarpLanes], running); --turns) has_run = true;
    }
    if (!has_run) grid.fault = "threads wait for others that never come";
  }
  self = nullptr;
}

}  // namespace forerun::gpu
