#include "runtime/program.h"

#include <utility>

#include "runtime/backoff.h"

namespace forerun {

Program::Program(const Kernels& kernels, Plan plan)
    : kernels_(kernels), plan_(std::move(plan)), events_(plan_.event_sizes.size()) {
  validate(kernels_, plan_);
  limits_ = {plan_.rows, kMaxExtent, plan_.page_size, plan_.states.slots};
  for (const KvCache& cache : plan_.caches) {
    limits_.groups.resize(greater(limits_.groups.size(), size_t(cache.group + 1)));
    StepLimits::Group& group = limits_.groups[cache.group];
    if (group.pages == 0) group = {cache.pages, cache.window};
    require(group.pages == cache.pages && group.window == cache.window,
            "the caches of a group differ in their pages or their window");
  }
  for (const Instruction& op : plan_.instructions) {
    if (op.opcode == Opcode::kAttend) {
      const KvCache& cache = plan_.caches[op.cache];
      const int64_t bytes = kChunkPositions / kSlabPositions * 2 * cache.part_bytes();
      if (cache.latent_dim || op.routes != kAbsent) staging_bytes_ = greater(staging_bytes_, bytes);
    }
    if (op.opcode == Opcode::kEmbed) {
      limits_.vocabulary = lesser(limits_.vocabulary, plan_.weights[op.weight].channels);
    }
  }
  for (const Task& task : plan_.tasks) {
    const Instruction& op = plan_.instructions[task.instruction];
    if (task.parts > 1) {
      const KvCache& cache = plan_.caches[op.cache];
      const int64_t heads = plan_.buffers[op.input].width / cache.head_dim;
      shared_heads_ = greater(shared_heads_, heads);
      partial_floats_ = greater(partial_floats_, heads * (kPartialHeader + cache.padded_dim()));
    }
    if (op.opcode != Opcode::kAllReduce) continue;
    const int64_t bytes = (task.row_end - task.row_begin) * plan_.buffers[op.input].stride;
    require(bytes < (1 << 30), "an all-reduce is too large");
    const size_t floats = plan_.ranks.count * bytes / sizeof(float);
    gathered_.resize(greater(gathered_.size(), floats));
  }
}

// Gathers the rows of all ranks and adds them in rank order. MPI's own reduction changes its order
// with the message's size, and so with the batch.
void Program::all_reduce(const Frame& frame, const Instruction& op, const Task& task) {
  const int64_t rows = lesser<int64_t>(task.row_end, frame.rows_in(op.input)) - task.row_begin;
  if (rows <= 0) return;
  const std::lock_guard<std::mutex> one_at_a_time(reducing_);
  const Ranks& ranks = plan_.ranks;
  const Buffer& input = plan_.buffers[op.input];
  const int64_t stride = input.stride / sizeof(float), length = (rows - 1) * stride + input.width;
  const int bytes = int(length * sizeof(float));
  has_gather_failed_ |=
      ranks.gather(frame.row_of(op.input, task.row_begin), bytes, ranks.byte_type, gathered_.data(),
                   bytes, ranks.byte_type, ranks.communicator) != 0;
  for (int64_t row = 0; row < rows; ++row) {
    float* sums = frame.row_of(op.output, task.row_begin + row);
    for (int64_t rank = 0; rank < ranks.count; ++rank) {
      const float* part = gathered_.data() + rank * length + row * stride;
      for (int64_t i = 0; i < input.width; ++i) sums[i] = rank ? sums[i] + part[i] : part[i];
    }
  }
}

void Program::check_adapter(const Span& span) const {
  require(span.adapter_size == plan_.weights.size(), "an adapter needs an entry for each weight");
  for (size_t i = 0; i < span.adapter_size; ++i) {
    const LoraFactors& factors = span.adapter[i];
    require(factors.rank >= 0 && factors.rank <= kMaxLoraRank, "an adapter's rank is out of range");
    const int64_t bytes = factors.rank * (factors.is_half ? 2 : 4);
    require(factors.a_bytes == bytes * round_up(plan_.weights[i].columns, kBlockValues) &&
                factors.b_bytes == bytes * round_up(plan_.weights[i].channels, kPanelChannels),
            "an adapter does not fit its weight");
  }
}

// Makes room for the partials of a step's rows, which depends on their positions.
SharedAttention Program::share_attention(const StepTables& tables) {
  const size_t rows = tables.num_rows;
  partials_.resize(greater(partials_.size(), size_t(rows * tables.chunks * partial_floats_)));
  arrivals_.assign(rows * shared_heads_, 0);
  return {partials_.data(), arrivals_.data()};
}

std::vector<int32_t> Program::run(Pool& pool, const std::vector<Span>& spans, uint8_t* scratch,
                                  int64_t scratch_bytes, Timing* timings) {
  require(scratch_bytes >= plan_.scratch_bytes && reinterpret_cast<uintptr_t>(scratch) % 16 == 0,
          "scratch memory is too small or not aligned");
  const std::vector<int64_t> words = lay_out(limits_, spans);
  const auto& tables = *reinterpret_cast<const StepTables*>(words.data());
  for (const Span& span : spans) {
    if (span.adapter) check_adapter(span);
  }
  std::vector<int32_t> argmax_ids(tables.num_selected, -1);
  const std::lock_guard<std::mutex> one_step(running_);
  const Frame frame = {tables,
                       plan_.buffers.data(),
                       plan_.weights.data(),
                       plan_.caches.data(),
                       scratch,
                       argmax_ids.data(),
                       plan_.pages_experts,
                       plan_.states,
                       share_attention(tables)};

  staging_.resize(greater(staging_.size(), size_t(pool.size() * staging_bytes_ / sizeof(Line))));
  for (Counter& event : events_) event.value.store(0, std::memory_order_relaxed);
  next_task_.value.store(0, std::memory_order_relaxed);
  const bool is_crowded = pool.is_crowded();
  pool.run([&](int worker) {
    Frame own = frame;
    own.staging = reinterpret_cast<uint8_t*>(staging_.data()) + worker * staging_bytes_;
    timings ? work<true>(own, worker, is_crowded, timings)
            : work<false>(own, worker, is_crowded, nullptr);
  });
  if (std::exchange(has_gather_failed_, false)) throw std::runtime_error("MPI_Allgather failed");
  return argmax_ids;
}

// Claims and runs tasks until none is left. A worker waits only for tasks that come before its own,
// and those are claimed already. The release on a signal and the acquire on a wait carry a task's
// writes to its readers.
template <bool IsTimed>
void Program::work(const Frame& frame, int worker, bool is_crowded, Timing* timings) {
  const auto now = []() -> int64_t {
    if (!IsTimed) return 0;
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  const size_t end = plan_.tasks.size();
  for (size_t ahead = end;;) {
    const int64_t claimed = now();
    const size_t index = ahead < end  ? ahead
                         : is_crowded ? claim_when_ready()
                                      : next_task_.value.fetch_add(1, std::memory_order_relaxed);
    if (index >= end) return;
    const Task& task = plan_.tasks[index];
    const Instruction& op = plan_.instructions[task.instruction];
    ahead = end;
    if (!is_ready(task)) {
      // Packing is brief, so its worker takes the product after it too, and has weights to fetch.
      if (op.opcode == Opcode::kPack) ahead = claim_product();
      await(task, ahead < end ? plan_.tasks[ahead] : task, frame.num_rows);
    }
    const int64_t began = now();
    if (op.opcode == Opcode::kAllReduce) {
      all_reduce(frame, op, task);
    } else {
      const int rows = frame.rows_in(op.output == kAbsent ? op.input : op.output);
      kernels_.ops[op.opcode].run(frame, op, task, lesser(int(task.row_end), rows));
    }
    events_[task.signal].value.fetch_add(1, std::memory_order_release);
    if (IsTimed) timings[index] = {worker, claimed, began, now()};
  }
}

bool Program::is_ready(const Task& task) const {
  for (int64_t wait = task.wait_begin; wait < task.wait_end; ++wait) {
    const int64_t event = plan_.waits[wait];
    if (events_[event].value.load(std::memory_order_acquire) < plan_.event_sizes[event])
      return false;
  }
  return true;
}

// Claims the next task only once it is ready. A worker that gives up its core while it waits must
// hold no task, or those that run wait for it.
size_t Program::claim_when_ready() {
  for (Backoff backoff;; backoff.wait()) {
    int64_t next = next_task_.value.load(std::memory_order_relaxed);
    while (size_t(next) < plan_.tasks.size() && is_ready(plan_.tasks[next])) {
      if (next_task_.value.compare_exchange_weak(next, next + 1, std::memory_order_relaxed))
        return next;
    }
    if (size_t(next) >= plan_.tasks.size()) return next;
  }
}

// Claims and returns the next task if it is a product, or else returns the number of tasks.
size_t Program::claim_product() {
  int64_t next = next_task_.value.load(std::memory_order_relaxed);
  const bool is_claimed =
      size_t(next) < plan_.tasks.size() &&
      plan_.instructions[plan_.tasks[next].instruction].opcode == Opcode::kLinear &&
      next_task_.value.compare_exchange_strong(next, next + 1, std::memory_order_relaxed);
  return is_claimed ? size_t(next) : plan_.tasks.size();
}

// Waits until `task` is ready. Weights depend on no event, so a wait is spent fetching the start of
// each run of `coming`.
void Program::await(const Task& task, const Task& coming, int rows) {
  constexpr int64_t kLine = 64, kMostBytes = 256 << 10;  // half of a small second-level cache
  const Instruction& op = plan_.instructions[coming.instruction];
  const uint8_t* starts[kStreams];
  int64_t count = 0, length = 0;
  if (op.opcode == Opcode::kLinear && coming.column_begin < coming.column_end) {
    const PanelRuns runs(coming.column_begin, coming.column_end, op.gate != kAbsent,
                         lesser(rows, int(coming.row_end)) - int(coming.row_begin),
                         plan_.weights[op.weight].format->runs);
    for (int64_t channel = runs.begin; channel < coming.column_end; channel += runs.channels) {
      starts[count++] = plan_.weights[op.weight].panel_of(channel);
      if (op.gate != kAbsent) starts[count++] = plan_.weights[op.gate].panel_of(channel);
    }
    const int64_t run_bytes =
        runs.channels / kPanelChannels * plan_.weights[op.weight].panel_bytes();
    length = lesser(run_bytes, kMostBytes / count);
  }
  Backoff backoff;
  for (int64_t fetched = 0; !is_ready(task); fetched += kLine) {
    if (fetched >= length) backoff.wait();
    for (int64_t i = 0; i < count && fetched < length; ++i)
      __builtin_prefetch(starts[i] + fetched, 0, 2);
  }
}

}  // namespace forerun
