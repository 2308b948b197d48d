// Defines the persistent kernel, which runs all of a plan's tasks for one step.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "runtime/plan.h"
#include "runtime/pool.h"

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
  const std::vector<LoraFactors>* adapter = nullptr;  // with an entry for each weight
  bool is_block = false;  // Attention that is not causal lets its rows see each other.
};

// A Program is a validated plan that runs steps on a pool's workers.
class Program {
 public:
  Program(const Kernels& kernels, Plan plan);

  // Runs one step, and returns the argmax of each output row. Throws std::invalid_argument, before
  // anything is written, if the spans do not fit the plan, the vocabulary or the cache. Any
  // `timings` get an entry for each task.
  std::vector<int32_t> run(Pool& pool, const std::vector<Span>& spans, uint8_t* scratch,
                           int64_t scratch_bytes, Timing* timings = nullptr);

  size_t num_tasks() const { return plan_.tasks.size(); }

 private:
  struct alignas(64) Counter {  // a cache line each, since different workers write them
    std::atomic<int64_t> value{0};
  };

  // Holds what the caches of one group have in common.
  struct Group {
    int64_t pages = 0, window = 0;
  };

  void check(const Span& span) const;
  void check_state(const Span& span) const;
  void check_adapter(const std::vector<LoraFactors>& adapter) const;
  std::vector<int64_t> slab_table(const Span& span, size_t group) const;
  SharedAttention share_attention(const std::vector<Row>& rows);
  template <bool IsTimed>
  void work(const Frame& frame, int worker, bool is_crowded, Timing* timings);
  void all_reduce(const Frame& frame, const Instruction& op, const Task& task);
  size_t claim_when_ready();
  bool is_ready(const Task& task) const;
  size_t claim_product();
  void await(const Task& task, const Task& coming, int rows);

  const Kernels& kernels_;
  const Plan plan_;
  std::vector<Group> groups_;
  int64_t vocabulary_ = kMaxExtent;
  int64_t shared_heads_ = 0, partial_floats_ = 0;  // the most of one row, and of its one chunk
  std::vector<float> partials_;
  std::vector<int32_t> arrivals_;
  std::vector<Counter> events_;
  Counter next_task_;
  std::mutex running_;
  // Events put all-reduces one after another, and the lock holds for a plan that does not.
  std::mutex reducing_;
  std::vector<float> gathered_;
  bool has_gather_failed_ = false;
};

}  // namespace forerun
