// Defines the persistent kernel, which runs all of a plan's tasks for one step.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "runtime/plan.h"
#include "runtime/pool.h"
#include "runtime/steps.h"

namespace forerun {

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

  struct alignas(64) Line {
    uint8_t bytes[64];
  };

  void check_adapter(const Span& span) const;
  SharedAttention share_attention(const StepTables& tables);
  template <bool IsTimed>
  void work(const Frame& frame, int worker, bool is_crowded, Timing* timings);
  void all_reduce(const Frame& frame, const Instruction& op, const Task& task);
  size_t claim_when_ready();
  bool is_ready(const Task& task) const;
  size_t claim_product();
  void await(const Task& task, const Task& coming, int rows);

  const Kernels& kernels_;
  const Plan plan_;
  StepLimits limits_;
  int64_t shared_heads_ = 0, partial_floats_ = 0;  // the most of one row, and of its one chunk
  std::vector<float> partials_;
  std::vector<int32_t> arrivals_;
  int64_t staging_bytes_ = 0;  // of each worker
  std::vector<Line> staging_;
  std::vector<Counter> events_;
  Counter next_task_;
  std::mutex running_;
  // Events put all-reduces one after another, and the lock holds for a plan that does not.
  std::mutex reducing_;
  std::vector<float> gathered_;
  bool has_gather_failed_ = false;
};

}  // namespace forerun
