// The probe behind the benchmark's "share of the read bandwidth".
#pragma once

#include "kernels/api.h"
#include "runtime/pool.h"

namespace forerun {

// Reads `data` once with all workers, each as `streams` interleaved runs. Returns a checksum.
uint32_t read_memory(const Kernels& kernels, Pool& pool, const uint8_t* data, size_t bytes,
                     int streams, bool prefetch);

}  // namespace forerun
