// Draws tokens and computes logprobs from one row of logits, with no sort of the vocabulary.
#pragma once

#include <tuple>
#include <vector>

#include "kernels/api.h"

namespace forerun {

struct Filters {
  double temperature, min_p;
  int64_t top_k;  // 0 or less: off
  double top_p;
};

// Returns argmax(logit / temperature + noise) over the tokens that min_p, top_k and top_p keep,
// applied in that order. Returns -1 if the logits allow no draw (a NaN, or no finite peak).
int sample(const Kernels& kernels, Logits logits, const Filters& filters, NoiseKey key);

using RankedLogprob = std::tuple<int, double, int>;  // token, logprob, rank from 1

// Returns the logprob of `token`, then those of the `top` best, or none if no draw is possible.
std::vector<RankedLogprob> logprobs(const Kernels& kernels, Logits logits, int token, int top);

}  // namespace forerun
