// Runs the threads of a launch. Warps take turns in a shuffled order, each for a random while, and
// a warp's lanes run one after another from one meeting to the next.
#pragma once

#include <algorithm>
#include <deque>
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
  int running;                   // threads
  std::string fault;
};

inline Grid grid;
inline void* scheduler;  // its stack pointer, while a thread runs
inline std::minstd_rand shuffling;

// A Turn runs each lane of a warp that can run, once, in the order of lane ^ flip.
struct Turn {
  Thread* lanes;
  int flip, next;

  // Makes the next such lane the running thread, and says whether there is one.
  bool advance() {
    while (next < kWarpLanes) {
      Thread* lane = lanes + (next++ ^ flip);
      if (lane->has_ended || (lane->awaited && lane->awaited->round == lane->round)) continue;
      self = lane, self->awaited = nullptr;
      return true;
    }
    return false;
  }
};

inline Turn turn;

// Goes straight on to the next lane. That mostly waits at the same call, whose return the CPU then
// predicts.
inline void yield() {
  void** own = &self->stack;
  switch_stacks(own, turn.advance() ? self->stack : scheduler);
}

inline void fail(const std::string& message) {
  grid.fault = message + ", in thread " + std::to_string(self->index) + " of block " +
               std::to_string(self->block->index);
  for (;;) switch_stacks(&self->stack, scheduler);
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
  self->has_ended = true, --grid.running;
  yield();
}

// Gives a warp a turn, and says whether any lane could run.
inline bool give_turn(Thread* lanes) {
  turn = {lanes, int(shuffling() % kWarpLanes), 0};
  if (!grid.fault.empty() || !turn.advance()) return false;
  switch_stacks(&scheduler, self->stack);
  return true;
}

// Runs some of the grid's blocks side by side, until they end or one fails.
inline void run_blocks(const int* indices, int count, size_t shared_bytes) {
  static std::vector<Thread> threads(kMostResident * kThreads);
  static std::vector<Warp> warps(kMostResident * kWarps);
  static std::deque<Region> memories;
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
    thread.stack = new_stack(stacks + (i + 1) * kStackBytes - i % 61 * 64, run_thread);
    thread.index = i % kThreads, thread.block = blocks + i / kThreads;
    thread.number = thread.block->index * kThreads + thread.index;
    thread.warp = &warps[i / kWarpLanes], thread.warp->meeting = {};
    thread.awaited = nullptr, thread.has_ended = false;
    thread.copies.clear(), thread.groups.clear();
  }
  std::vector<int> order(count * kWarps);
  std::iota(order.begin(), order.end(), 0);
  for (grid.running = count * kThreads; grid.running && grid.fault.empty();) {
    std::shuffle(order.begin(), order.end(), shuffling);
    bool has_run = false;
    for (int warp : order) {
      int turns = 1 << shuffling() % 8;
      for (; turns && give_turn(&threads[warp * kWarpLanes]); --turns) has_run = true;
    }
    if (!has_run && grid.fault.empty()) grid.fault = "threads wait for others that never come";
  }
  self = nullptr;
}

}  // namespace forerun::gpu
