// Defines a plan bound to its weights and cache, and the checks that make it safe to run.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "kernels/api.h"

namespace forerun {

// Bounds every width, row count and position, so that index arithmetic cannot overflow.
constexpr int64_t kMaxExtent = 1 << 24;

// Holds a pointer to MPI_Allgather and its handles, so that the core links no MPI. The handles are
// integers in some libraries and pointers in others, and either passes as a word.
struct Ranks {
  int (*gather)(const void*, int, uintptr_t, void*, int, uintptr_t, uintptr_t) = nullptr;
  uintptr_t byte_type = 0, communicator = 0;
  int64_t count = 1;
};

struct Plan {
  int64_t rows, scratch_bytes;
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
  std::vector<Task> tasks;
  std::vector<int64_t> waits;
  std::vector<int64_t> event_sizes;  // the number of tasks that signal each event
  std::vector<Weight> weights;
  std::vector<int64_t> weight_bytes;
  std::vector<KvCache> caches;
  int64_t page_size;
  States states;
  Ranks ranks;
  bool pages_experts = false;
};

inline void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(fault);
}

inline void check_page_size(int64_t size) {
  require(size >= 1 && size <= 65536 && size % kSlabPositions == 0,
          "a page's size is out of range");
}

// Gives the plan its caches. Throws std::invalid_argument unless each lies within `memory`.
void bind_caches(Plan& plan, const std::vector<Cache>& records, int64_t page_size, uint16_t* memory,
                 int64_t size);

// Throws std::invalid_argument unless every task stays within its memory and none can deadlock.
void validate(const Kernels& kernels, const Plan& plan);

}  // namespace forerun
