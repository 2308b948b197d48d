// Defines how a token is drawn from a row of logits, for the CPU and for a GPU.
#pragma once

#include "kernels/api.h"
#include "kernels/scalar_math.h"

namespace forerun {

struct Filters {
  double temperature, min_p;
  int64_t top_k;  // 0 or less: off
  double top_p;
};

constexpr int kMassRun = 1024;  // Longer float32 sums would lose the tail's small terms.
constexpr int32_t kLastToken = 0x7fffffff;
constexpr float kLowestLogit = -0x1.fffffep127f;

constexpr Cut all_finite() { return {kLowestLogit, kLastToken}; }

constexpr bool ranks_before(const Cut& a, const Cut& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

// Returns argmax(logit / temperature + noise) over the tokens that min_p, top_k and top_p keep,
// applied in that order. `top` is the argmax of the row, which also has:
//
//   logit(token)
//   best(count)                      a Cut that keeps so many tokens, or all that are finite
//   mass(cut, peak, sharpness)       as in Kernels
//   noisy_argmax(cut, top, sharpness)
template <class Row>
int draw(const Row& row, int top, const Filters& filters) {
  const float peak = row.logit(top), sharpness = float(1 / lesser(filters.temperature, 1e30));
  Cut cut = all_finite();
  if (filters.min_p > 1e-300) {
    const double floor = peak + natural_log(filters.min_p) / sharpness;
    cut.logit = float(greater<double>(floor, kLowestLogit));
  }
  if (filters.top_k > 0) {
    const Cut best = row.best(filters.top_k);
    if (ranks_before(best, cut)) cut = best;
  }
  // A token is in the nucleus if those ranked before it hold less than top_p of the mass. If the
  // winner is not, the nucleus lies among those, and so does its own winner under the same noise.
  const double limit = filters.top_p < 1 ? filters.top_p * row.mass(cut, peak, sharpness) : 0;
  for (;;) {
    const int winner = row.noisy_argmax(cut, top, sharpness);
    if (winner == top || filters.top_p == 1) return winner;
    cut = {row.logit(winner), winner - 1};
    if (row.mass(cut, peak, sharpness) < limit) return winner;
  }
}

}  // namespace forerun
