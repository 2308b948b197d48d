// Takes a recurrent state through a span, with the slots and logs of kernels/recurrence.h.
//
// A step's spans write different slots, and read none that another writes, so they run side by
// side. A rule holds its part of the state in registers:
//
//   load(state), store(state)          The first takes null for zeros.
//   advance(begin, end, logs)          goes through these positions, and perhaps logs their entries
#pragma once

#include "gpu/command.h"

namespace forerun::gpu {

// A HeadSpan is one head's part of a span.
struct HeadSpan {
  const StateSpan& span;
  float* slots;  // The head's state in the first slot, which its log follows.
  int64_t slot_floats;
  int state_floats, entry_floats;

  FORERUN_INLINE HeadSpan(const Frame& frame, const Instruction& op, int index, int head, int state,
                          int entry)
      : span(frame.spans[index]),
        slots(frame.states.data + op.state + int64_t(head) * (state + kMaxLogged * entry)),
        slot_floats(frame.states.slot_floats),
        state_floats(state),
        entry_floats(entry) {}

  FORERUN_INLINE float* state_in(int64_t slot) const { return slots + slot * slot_floats; }
  // Returns the step's row at a position, or a negative number for a token that is replayed.
  FORERUN_INLINE int row_at(int position) const {
    return position < span.start ? kAbsent : int(span.first_row + position - span.start);
  }
  FORERUN_INLINE const float* replayed(int position) const {
    return state_in(span.target) + state_floats + (position - span.source_position) * entry_floats;
  }
  FORERUN_INLINE float* logged(int position) const {
    return state_in(span.target) + state_floats + (position - span.target_position) * entry_floats;
  }

  template <class Rule>
  FORERUN_INLINE void run(Rule& rule) const {
    rule.load(span.source == kAbsent ? nullptr : state_in(span.source));
    const int snapshots = int(span.snapshots_end - span.snapshots);
    FORERUN_NO_UNROLL
    for (int i = 0, position = int(span.source_position); i < snapshots + 2; ++i) {
      const bool logs = i > snapshots;
      const Snapshot stop = i < snapshots
                                ? span.snapshots[i]
                                : Snapshot{logs ? span.end : span.target_position, span.target};
      rule.advance(position, int(stop.position), logs);
      if (!logs) rule.store(state_in(stop.slot));
      position = int(stop.position);
    }
  }
};

FORERUN_INLINE int num_spans(const Frame& frame) { return int(frame.spans_end - frame.spans); }

}  // namespace forerun::gpu
