// Takes one head of a recurrent layer through the spans of a step, token by token.
//
// In a slot, a head has its state and then a log of kMaxLogged entries. An entry is all that the
// state needs of one token. Rows that may yet be rejected run on a copy of the state, and leave
// their entries in the log. A later step replays those that came true, through the same code.
//
// A rule has the arithmetic:
//
//   state_floats(), entry_floats()
//   prepare(index, row, entry)     fills in the entry of a row, the index-th of a Run
//   run(run, state, keeps)         advances the state, or only a copy of it unless `keeps`
#pragma once

#include "kernels/api.h"
#include "kernels/vector_math.h"

namespace forerun::FORERUN_ISA {

// A Run is a few consecutive tokens.
struct Run {
  const float* entries[kMaxLogged];
  float* outputs[kMaxLogged];  // null for a token that is replayed
  int count;
};

template <class Rule>
int64_t head_floats(const Rule& rule) {
  return rule.state_floats() + kMaxLogged * rule.entry_floats();
}

template <class Rule>
void recur(const Frame& frame, const Instruction& op, int64_t head, Rule& rule) {
  const int64_t entry_floats = rule.entry_floats(), state_bytes = rule.state_floats() * 4;
  const auto state_in = [&](int64_t slot) {
    return frame.states.data + slot * frame.states.slot_floats + op.state +
           head * head_floats(rule);
  };
  alignas(kCacheLine) float spare_entries[kMaxLogged * Rule::kMostEntryFloats];

  for (const StateSpan* span = frame.spans; span != frame.spans_end; ++span) {
    float *state = state_in(span->target), *log = state + rule.state_floats();
    int64_t position = span->source_position;
    const auto advance_to = [&](int64_t end, bool keeps) {
      while (position < end) {
        Run run;
        run.count = int(lesser<int64_t>(kMaxLogged, end - position));
        for (int i = 0; i < run.count; ++i, ++position) {
          if (position < span->start) {
            run.entries[i] = log + (position - span->source_position) * entry_floats;
            run.outputs[i] = nullptr;
            continue;
          }
          const int64_t row = span->first_row + position - span->start;
          float* entry = (keeps ? spare_entries : log) + i * entry_floats;
          rule.prepare(i, row, entry);
          run.entries[i] = entry;
          run.outputs[i] = frame.row_of(op.output, row) + head * op.size;
        }
        rule.run(run, state, keeps);
      }
    };

    if (span->source == kAbsent) {
      std::memset(state, 0, state_bytes);
    } else if (span->source != span->target) {
      std::memcpy(state, state_in(span->source), state_bytes);
    }
    for (const Snapshot* each = span->snapshots; each != span->snapshots_end; ++each) {
      advance_to(each->position, true);
      std::memmove(state_in(each->slot), state, state_bytes);
    }
    advance_to(span->target_position, true);
    advance_to(span->end, false);
  }
}

}  // namespace forerun::FORERUN_ISA
