// ARGMAX picks each row's token: by its PickRule, or else the first with the largest logit.
#pragma once

#include "gpu/logits.h"

namespace forerun::gpu::ops {

struct Argmax {
  static FORERUN_INLINE void run_row(const Frame& frame, const Instruction& op, int row) {
    const Launch& launch = context().launch;
    const PickRule* rule = launch.rules ? at_address<const PickRule>(launch.rules) + row : nullptr;
    float* values = frame.row_of(op.input, row);
    const int size = int(frame.buffers[op.input].width);
    const NoiseKey key = rule ? noise_key(rule->seed, rule->sample, rule->position) : NoiseKey{};
    const LogitRow logits(values, size, at_address<const int32_t>(launch.head_tokens), key);
    int top, failure = kNotFinite;
    FORERUN_NO_UNROLL
    for (;; failure = kRuledOut) {
      top = logits.argmax();
      if (top < 0 || failure == kRuledOut || !rule || !(rule->mask || rule->num_edits)) break;
      edit(*rule, values, size);
    }
    Picked picked = {failure, 0, 0, 0};
    if (top >= 0) {
      const bool draws = rule && rule->temperature > 0;
      const int place =
          draws ? draw(logits, top, {rule->temperature, rule->min_p, rule->top_k, rule->top_p})
                : top;
      picked.token = logits.token_at(place), picked.logit = values[place];
      if (rule && rule->wants_chance) {
        const float mass = float(logits.mass(all_finite(), values[top], 1));
        picked.chance = exp(picked.logit - values[top]) / mass;
      }
    }
    if (thread_index() > 0) return;
    FORERUN_NO_UNROLL
    for (int i = 0; rule && i < rule->num_stops; ++i) {
      picked.stops |= at_address<const int32_t>(rule->stops)[i] == picked.token;
    }
    at_address<Picked>(launch.picked)[row] = picked;
  }

 private:
  // Each edit is one IEEE operation on a logit, as in sampling/sampler.py.
  static FORERUN_INLINE void edit(const PickRule& rule, float* values, int size) {
    if (const uint8_t* mask = at_address<const uint8_t>(rule.mask)) {
      in_batches<8>(
          thread_index(), size, kThreads, [&](int i) { return mask[i / 8]; },
          [&](int i, uint8_t bits) {
            if (!(bits >> i % 8 & 1)) values[i] = -kInfinity;
          });
    }
    FORERUN_NO_UNROLL
    for (int index = 0;; ++index) {
      sync_block();
      if (index == rule.num_edits) return;
      const LogitEdit own = at_address<const LogitEdit>(rule.edits)[index];
      each_index(int(own.size), [&](int i) {
        float& logit = values[at_address<const int32_t>(own.places)[i]];
        const float value = at_address<const float>(own.values)[i];
        logit = !own.is_penalty ? logit + value : logit > 0 ? logit / value : logit * value;
      });
    }
  }
};

}  // namespace forerun::gpu::ops
