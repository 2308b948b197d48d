// Defines what a block knows of the op that it runs, and where that lies in shared memory.
#pragma once

#include "gpu/lanes.h"
#include "gpu_model.h"

namespace forerun::gpu {

// Says whether the model has an op. The code of any other is left out.
constexpr bool has_op(int opcode) { return kOpcodes >> opcode & 1; }

// A Command is an instruction with its own small tables, so that one read fetches all of it.
// backends/cuda/commands.py writes it.
struct Command {
  Schedule schedule;
  Stream stream;
  Instruction op;
  Buffer buffers[kCommandBuffers];
  Weight weights[kCommandWeights];  // without their formats, which the schedule has
  KvCache cache;
};
static_assert(sizeof(Command) == kCommandBytes && kCommandBytes <= 4 * kThreads);

// Holds what ARGMAX gives for a row. backends/cuda/picks.py reads it.
struct Picked {
  int32_t token, stops;
  float logit, chance;
};
static_assert(sizeof(Picked) == kPickedBytes && sizeof(PickRule) == kRuleBytes);
static_assert(sizeof(StepTables) == kTablesBytes && sizeof(Row) == kRowBytes);
static_assert(sizeof(Copy) == kCopyBytes);

// A block's shared memory has this first, then its work area, and then any ring of weights.
struct Context {
  Command command;
  Frame frame;
  Launch launch;
};
static_assert(sizeof(Context) <= kContextBytes);

FORERUN_INLINE Context& context() { return *reinterpret_cast<Context*>(shared_memory()); }
FORERUN_INLINE const Schedule& schedule() { return context().command.schedule; }
FORERUN_INLINE uint8_t* work_area() { return shared_memory() + kContextBytes; }
FORERUN_INLINE float* work_floats() { return reinterpret_cast<float*>(work_area()); }

template <class Item>
FORERUN_INLINE Item* at_address(int64_t address) {
  return reinterpret_cast<Item*>(address);
}

// Returns this thread's word of a launch's command, or zero past their end.
FORERUN_INLINE uint32_t fetch_command(const Launch& launch, int index) {
  if (index >= launch.num_commands || 4 * thread_index() >= kCommandBytes) return 0;
  return at_address<const uint32_t>(launch.commands)[index * (kCommandBytes / 4) + thread_index()];
}

FORERUN_INLINE void set_command(uint32_t word) {
  if (4 * thread_index() < kCommandBytes) store(shared_memory() + 4 * thread_index(), word);
}

// Fills in the context for a launch's first command.
FORERUN_INLINE void begin(const Launch& launch) {
  set_command(fetch_command(launch, 0));
  if (thread_index() == 0) context().launch = launch;
  if (thread_index() == kThreads - 1) {
    const Command& command = context().command;
    context().frame = {*at_address<const StepTables>(launch.tables),
                       command.buffers,
                       command.weights,
                       &command.cache,
                       at_address<uint8_t>(launch.scratch),
                       nullptr,
                       false,
                       {at_address<float>(launch.states), 0, launch.slot_floats},
                       {at_address<float>(launch.partials), nullptr}};
    context().frame.selected += launch.first_selected;
    context().frame.num_selected = int(launch.selected);
  }
  sync_block();
}

}  // namespace forerun::gpu
