// Declares the probes that measure the benchmark's read bandwidth and arithmetic limit.
#pragma once

#include "kernels/api.h"
#include "runtime/pool.h"

namespace forerun {

// Reads `data` once with all workers, each as `streams` interleaved runs. Returns a checksum.
uint32_t read_memory(const Kernels& kernels, Pool& pool, const uint8_t* data, size_t bytes,
                     int streams, bool prefetch);

// Has all workers share `pieces` short runs of arithmetic. Returns the number of multiply-adds.
int64_t multiply_adds(const Kernels& kernels, Pool& pool, int bits, int pieces);

}  // namespace forerun
