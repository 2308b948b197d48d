// Defines the one way in which the blocks of a launch wait for each other.
//
// The emulator cannot show a weak memory order, so this argues it from the PTX manual's "Memory
// Consistency Model". A block's barrier synchronizes its threads, so their accesses precede thread
// 0's release. Each add to the counter is an atomic of scope .gpu, so an acquire that reads the
// last add observes all earlier ones through that chain, and synchronizes with every release. The
// second barrier passes this on to the other threads. Causality order is transitive, so all
// accesses before arrive() precede all after wait(). Cooperative groups' grid.sync() is built in
// the same way.
#pragma once

#include "gpu/command.h"

namespace forerun::gpu {

// A GridBarrier counts arrivals in a word that is zero at the launch. All blocks must be resident.
class GridBarrier {
 public:
  FORERUN_INLINE explicit GridBarrier(const Launch& launch) : launch_(launch) {}

  // The block's threads have met once this returns, so they may reuse shared memory.
  FORERUN_INLINE void arrive() {
    sync_block();
    if (thread_index() == 0) add_release(counter());
    expected_ += num_blocks();
  }

  // A wait that runs out sets the counter's top bit, which ends all others and tells the host.
  FORERUN_INLINE void wait() const {
    for (int polls = 0; thread_index() == 0 && load_acquire(counter()) < expected_; ++polls) {
      if (polls == int(launch_.patience)) set_bits(counter(), 1u << 31);
    }
    sync_block();
  }

 private:
  FORERUN_INLINE uint32_t* counter() const { return at_address<uint32_t>(launch_.counter); }

  const Launch& launch_;
  uint32_t expected_ = 0;
};

}  // namespace forerun::gpu
