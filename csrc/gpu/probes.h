// Defines the kernels that measure what a GPU can do at best. Each leaves a sum where no step reads
// it, so that its work is not optimized away.
#pragma once

#include "gpu/command.h"

namespace forerun::gpu {

// Reads `num_commands` times 16 bytes at `commands`.
FORERUN_KERNEL(2) read_memory(FORERUN_ARGUMENT Launch launch) {
  using Bytes = Array<uint32_t, 4>;
  uint32_t sum = 0;
  in_batches<8>(
      block_index() * kThreads + thread_index(), int(launch.num_commands), num_blocks() * kThreads,
      [&](int i) { return load<Bytes>(at_address<const Bytes>(launch.commands) + i); },
      [&](int, const Bytes& bytes) { sum += bytes[0] ^ bytes[1] ^ bytes[2] ^ bytes[3]; });
  if (sum == 0x600d) *at_address<uint32_t>(launch.scratch) = sum;
}

// Has each warp make `num_commands` times kProbeChains multiplications: of matrices, or of a float
// a lane.
FORERUN_KERNEL(2) multiply_matrices(FORERUN_ARGUMENT Launch launch) {
  const uint32_t seed = thread_index();
  int sums[kProbeChains][4] = {}, total = 0;
  for (int round = 0; round < int(launch.num_commands); ++round) {
    unrolled<kProbeChains>([&](int i) {
      multiply_32({seed, seed, seed, seed}, {seed, seed + i}, sums[i][0], sums[i]);
    });
  }
  unrolled<kProbeChains>([&](int i) { total ^= sums[i][0]; });
  if (total == 0x600d) *at_address<int>(launch.scratch) = total;
}

FORERUN_KERNEL(2) multiply_floats(FORERUN_ARGUMENT Launch launch) {
  float sums[kProbeChains] = {}, total = 0;
  for (int round = 0; round < int(launch.num_commands); ++round) {
    unrolled<kProbeChains>([&](int i) { sums[i] = fma(sums[i], 0.5f, float(thread_index() + i)); });
  }
  unrolled<kProbeChains>([&](int i) { total += sums[i]; });
  if (total < 0) *at_address<float>(launch.scratch) = total;
}

}  // namespace forerun::gpu
