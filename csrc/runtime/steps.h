// Checks a step's spans, and writes the tables that the kernels of a CPU or a GPU read.
#pragma once

#include <vector>

#include "runtime/plan.h"

namespace forerun {

// A Span holds consecutive tokens of one sequence.
struct Span {
  std::vector<int64_t> tokens;
  int64_t start;  // the first token's position
  // There is one table for each cache group. A page may be kAbsent only if it lies behind the
  // group's window.
  std::vector<std::vector<int64_t>> page_tables;
  int64_t num_outputs;  // results are wanted for this many rows, the last ones
  bool uses_long_rope = false;
  int64_t first_seen = 0;  // Attention sees no earlier position.
  StateUse state = {kAbsent, kAbsent, 0, 0};
  std::vector<Snapshot> snapshots = {};
  const LoraFactors* adapter = nullptr;  // with an entry for each weight
  size_t adapter_size = 0;
  bool is_block = false;  // Attention that is not causal lets its rows see each other.
};

// Holds what a step must stay within.
struct StepLimits {
  // Holds what the caches of one group have in common.
  struct Group {
    int64_t pages = 0, window = 0;
  };

  int64_t rows = 0, vocabulary = kMaxExtent, page_size = 0, state_slots = 0;
  std::vector<Group> groups = {};
};

// Returns a StepTables and then all that it points to, to be read at `address`, or else in place.
// Throws std::invalid_argument if the spans do not fit the limits.
std::vector<int64_t> lay_out(const StepLimits& limits, const std::vector<Span>& spans,
                             uintptr_t address = 0);

}  // namespace forerun
