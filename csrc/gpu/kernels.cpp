// Defines the GPU's kernels. backends/cuda/source.py adds the headers that say which ops and
// formats a model has.
#include "gpu/attention.h"
#include "gpu/barrier.h"
#include "gpu/convolution.h"
#include "gpu/probes.h"
#include "gpu/scan.h"
#include "gpu/streamed_product.h"
#include "gpu/tiled_experts.h"
#include "gpu_ops.h"

namespace forerun::gpu {
namespace {

// Runs an op that takes each row by itself. A row always falls to the same block, so a run of such
// ops needs no wait for other blocks.
template <bool Picks = true>
FORERUN_INLINE void run_rows(const Frame& frame, const Instruction& op) {
  const int rows = frame.rows_in(op.output == kAbsent ? op.input : op.output);
  FORERUN_NO_UNROLL
  for (int row = block_index(); row < rows; row += num_blocks()) {
    if (row != block_index()) sync_block();
    switch (int(op.opcode)) {
#define FORERUN_OP(Name)                                                                 \
  case Opcode::k##Name:                                                                  \
    if (Picks || Opcode::k##Name != Opcode::kArgmax) ops::Name::run_row(frame, op, row); \
    break;
      FORERUN_OPS(FORERUN_OP)
    }
  }
}

FORERUN_INLINE void run_spans(const Frame& frame, const Instruction& op) {
  if (has_op(Opcode::kConvolve) && op.opcode == Opcode::kConvolve) Convolution::run(frame, op);
  if (has_op(Opcode::kScan) && op.opcode == Opcode::kScan) Scan::run(frame, op);
}

FORERUN_INLINE void attend_whole(const Frame& frame, const Instruction& op) {
  with_slab(frame.caches[op.cache],
            [&](auto slab) { Attention<decltype(slab), kManyQueries>(frame, op).run(1); });
}

// Notes the time in the first block, if the step is profiled.
FORERUN_INLINE void stamp(const Launch& launch, int index) {
  if (!launch.stamps || thread_index() || block_index()) return;
  at_address<int64_t>(launch.stamps)[index] = nanoseconds();
}

// Calls run(frame, op) for each of a launch's commands. It fetches one while the one before runs.
template <class Run>
FORERUN_INLINE void each_command(GridBarrier* barrier, Run run) {
  const Launch& launch = context().launch;
  FORERUN_NO_UNROLL
  for (int next = 1;; ++next) {
    const uint32_t word = fetch_command(launch, next);
    const bool waits = barrier && schedule().ends_phase;
    stamp(launch, 2 * next - 2);
    run(context().frame, context().command.op);
    stamp(launch, 2 * next - 1);
    if (next == launch.num_commands) return;
    if (waits) {
      barrier->arrive();
      set_command(word);
      barrier->wait();
    } else {
      sync_block();
      set_command(word);
      sync_block();
    }
  }
}

FORERUN_INLINE void make_copy(const Copy& own) {
  const auto in_units = [&](auto unit) {
    using Unit = decltype(unit);
    in_batches<4>(
        thread_index(), int(own.bytes / sizeof unit), kThreads,
        [&](int i) { return load<Unit>(at_address<const Unit>(own.source) + i); },
        [&](int i, const Unit& each) { store(at_address<Unit>(own.target) + i, each); });
  };
  own.bytes % 16 ? in_units(uint32_t()) : in_units(Array<uint32_t, 4>());
}

// Brings in what earlier steps of a chain have given. A target may be another copy's source, so all
// go by way of a third place.
FORERUN_INLINE void feed(const Launch& launch, GridBarrier& barrier) {
  const int count = int(launch.num_feeds);
  FORERUN_NO_UNROLL
  for (int end = count; count && end <= 2 * count; end += count) {
    FORERUN_NO_UNROLL
    for (int i = end - count + block_index(); i < end; i += num_blocks()) {
      make_copy(at_address<const Copy>(launch.feeds)[i]);
    }
    barrier.arrive();
    barrier.wait();
  }
}

FORERUN_INLINE void run_step(GridBarrier& barrier) {
  Ring ring;
  bool is_packed = false;
  // Unless this is inlined early, the ring lies in local memory and not in registers.
  each_command(&barrier, [&](const Frame& frame, const Instruction& op) FORERUN_ALWAYS {
    if (op.opcode == Opcode::kLinear || op.opcode == Opcode::kExperts) {
      return StreamedProduct(frame, op).run(ring, is_packed);
    }
    if (op.opcode == Opcode::kConvolve || op.opcode == Opcode::kScan) return run_spans(frame, op);
    if (op.opcode != Opcode::kAttend) return run_rows(frame, op);
    with_slab(frame.caches[op.cache], [&](auto slab) {
      const Attention<decltype(slab), kFewQueries> attention(frame, op);
      const int reach = attention.reach();
      attention.run(reach);
      if (reach == 1) return;
      barrier.arrive();
      barrier.wait();
      attention.merge();
    });
  });
}

}  // namespace

// Runs a whole step of up to kFewRows rows, and then the next of its chain, until a row has picked
// a stop. Launch it cooperatively, a block for each multiprocessor.
FORERUN_KERNEL(1) step(FORERUN_ARGUMENT Launch first) {
  GridBarrier barrier(first);
  FORERUN_NO_UNROLL
  for (const Launch* next = &first; next;) {
    feed(*next, barrier);
    begin(*next);
    run_step(barrier);
    const Picked* picked = at_address<const Picked>(context().launch.picked);
    const int rows = int(context().launch.selected);
    if (!(next = at_address<const Launch>(context().launch.next))) return;
    barrier.arrive();
    barrier.wait();
    FORERUN_NO_UNROLL
    for (int row = 0; row < rows; ++row) next = picked[row].stops ? nullptr : next;
  }
}

// The next few make up a larger step. This one runs several commands, with a block for each row.
FORERUN_KERNEL(2) rowwise(FORERUN_ARGUMENT Launch launch) {
  begin(launch);
  each_command(nullptr,
               [](const Frame& frame, const Instruction& op) { run_rows<false>(frame, op); });
}

FORERUN_KERNEL(1) recur(FORERUN_ARGUMENT Launch launch) {
  begin(launch);
  each_command(nullptr, [](const Frame& frame, const Instruction& op) { run_spans(frame, op); });
}

// Defines a kernel that runs one command, by calling `run` with its frame and its instruction.
#define FORERUN_SINGLE(name, ...)                          \
  FORERUN_KERNEL(1) name(FORERUN_ARGUMENT Launch launch) { \
    begin(launch);                                         \
    stamp(launch, 0);                                      \
    __VA_ARGS__(context().frame, context().command.op);    \
  }
#define FORERUN_PRODUCT(number, name, ...) \
  FORERUN_SINGLE(multiply_##name, multiply_tile<Sized<__VA_ARGS__>>)
#define FORERUN_EXPERTS(number, name, ...) \
  FORERUN_SINGLE(experts_##name, multiply_experts<Sized<__VA_ARGS__>>)

FORERUN_INLINE void pick_row(const Frame& frame, const Instruction& op) {
  ops::Argmax::run_row(frame, op, block_index());
}

FORERUN_SINGLE(pick, pick_row)  // It needs more registers than `rowwise` has.
FORERUN_SINGLE(attend, attend_whole)
FORERUN_GPU_FORMATS(FORERUN_PRODUCT)
FORERUN_EXPERT_FORMATS(FORERUN_EXPERTS)

// Makes a Copy with each block. A page of the cache lies in a run for each head of each layer.
FORERUN_KERNEL(2) copy(FORERUN_ARGUMENT Launch launch) {
  make_copy(at_address<const Copy>(launch.commands)[block_index()]);
}

}  // namespace forerun::gpu
