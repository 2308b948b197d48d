#include "runtime/probes.h"

#include <atomic>

#include "runtime/plan.h"

namespace forerun {

uint32_t read_memory(const Kernels& kernels, Pool& pool, const uint8_t* data, size_t bytes,
                     int streams, bool prefetch) {
  require(streams >= 1 && streams <= 64, "streams must be within 1 to 64");
  constexpr size_t kShare = 1 << 20;
  std::atomic<size_t> next{0};
  std::atomic<uint32_t> checksum{0};
  pool.run([&](int) {
    for (size_t offset; (offset = next.fetch_add(kShare)) < bytes;) {
      const size_t length = lesser(kShare, bytes - offset);
      checksum ^= kernels.read_memory(data + offset, length, streams, prefetch);
    }
  });
  return checksum;
}

int64_t multiply_adds(const Kernels& kernels, Pool& pool, int bits, int pieces) {
  std::atomic<int64_t> next{0}, total{0};
  pool.run([&](int) {
    while (next++ < pieces) total += kernels.multiply_adds(bits, 100'000);
  });
  return total;
}

}  // namespace forerun
