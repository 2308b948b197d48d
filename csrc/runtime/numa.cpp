#include "runtime/numa.h"

#if defined(__linux__)
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace forerun {

#if defined(__linux__)
bool interleave(const uint8_t* data, size_t bytes, uint64_t nodes) {
  const unsigned long mask[2] = {nodes, 0}, mask_bits = 65;
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) || policy != MPOL_DEFAULT ||
      syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, mask, mask_bits)) {
    return false;
  }
  // A file's pages follow the policy of the thread that reads them in, not that of the mapping.
  const size_t page = size_t(sysconf(_SC_PAGESIZE));
  for (size_t offset = 0; offset < bytes; offset += page) {
    static_cast<void>(static_cast<const volatile uint8_t*>(data)[offset]);
  }
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0ul);
  // This moves those that were in memory already, unless another process maps them too. It takes
  // a page on any of the nodes for well placed, so each stripe is sent to its own.
  constexpr size_t kStripe = 2 << 20;
  bool is_placed = true;
  for (size_t offset = 0, node = 0; offset < bytes; offset += kStripe, ++node) {
    while (!(nodes >> node % 64 & 1)) ++node;
    const unsigned long own[2] = {1ul << node % 64, 0};
    const size_t length = bytes - offset < kStripe ? bytes - offset : kStripe;
    is_placed &=
        !syscall(SYS_mbind, data + offset, length, MPOL_BIND, own, mask_bits, MPOL_MF_MOVE);
    syscall(SYS_mbind, data + offset, length, MPOL_DEFAULT, nullptr, 0ul, 0u);
  }
  return is_placed;
}
#else
bool interleave(const uint8_t*, size_t, uint64_t) { return false; }
#endif

}  // namespace forerun
