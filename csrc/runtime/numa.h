// Places memory on machines with several NUMA nodes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

// Spreads a mapping's pages over the nodes in `nodes` (a bit for each), and reads them in. Any
// worker may claim any task, so an even spread is what lets all memory controllers work at once.
// Returns false if the system refuses or the user has chosen a policy.
bool interleave(const uint8_t* data, size_t bytes, uint64_t nodes);

}  // namespace forerun
