// Decides which of a layer's experts have a slot on the GPU.
#pragma once

#include <cmath>
#include <vector>

#include "runtime/plan.h"

namespace forerun {

// An ExpertCache keeps the experts with the most uses, of which recent ones count most. Keeping the
// latest alone would hit no more often, and upload far more; docs/kernels.md has figures.
class ExpertCache {
 public:
  // A use counts half after so many tokens.
  ExpertCache(int experts, int slots, double half_life)
      : experts_(lesser(greater(experts, 0), kMaxExperts)),
        slots_(slots),
        growth_(std::exp2(1 / half_life)) {
    require(slots >= 1 && slots <= experts && experts <= kMaxExperts && half_life >= 0.1,
            "a cache of experts is out of range");
  }

  void begin_step() { ++step_; }

  void begin_token() {
    if ((weight_ *= growth_) < 1e100) return;
    for (Expert& each : experts_) each.score /= weight_;
    weight_ = 1;
  }

  // Notes a use, and returns the expert's slot, or kAbsent unless it has arrived there.
  int use(int expert) {
    Expert& own = at(expert);
    own.score += weight_, own.step = step_;
    return own.has_arrived ? own.slot : kAbsent;
  }

  // Gives a slot to one that this step has missed, and returns it, or kAbsent if none deserves one.
  // The step's own experts keep theirs, since its kernels are about to read those.
  int admit() {
    int best = kAbsent, worst = kAbsent;
    for (int id = 0; id < int(experts_.size()); ++id) {
      const Expert& own = experts_[id];
      if (own.step == step_ && own.slot == kAbsent) {
        if (best == kAbsent || own.score > experts_[best].score) best = id;
      } else if (own.step != step_ && own.has_arrived) {
        if (worst == kAbsent || own.score < experts_[worst].score) worst = id;
      }
    }
    if (best == kAbsent) return kAbsent;
    if (num_used_ < slots_) return give(num_used_++, best);
    if (worst == kAbsent || experts_[best].score <= kMargin * experts_[worst].score) return kAbsent;
    const int slot = experts_[worst].slot;
    experts_[worst].slot = kAbsent, experts_[worst].has_arrived = false;
    return give(slot, best);
  }

  int slot_of(int expert) { return at(expert).slot; }
  void arrive(int expert) { at(expert).has_arrived = at(expert).slot != kAbsent; }

 private:
  static constexpr double kMargin = 1.5;  // Two that are nearly equal would swap again and again.

  struct Expert {
    double score = 0;
    int64_t step = kAbsent;  // of its last use
    int slot = kAbsent;
    bool has_arrived = false;
  };

  Expert& at(int expert) {
    require(expert >= 0 && expert < int(experts_.size()), "an expert's id is out of range");
    return experts_[expert];
  }

  int give(int slot, int expert) { return experts_[expert].slot = slot, expert; }

  std::vector<Expert> experts_;
  const int slots_;
  const double growth_;
  double weight_ = 1;
  int64_t step_ = 0;
  int num_used_ = 0;
};

}  // namespace forerun
