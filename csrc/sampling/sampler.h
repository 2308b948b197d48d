// Draws tokens and computes logprobs from one row of logits, with no sort of the vocabulary.
#pragma once

#include <tuple>
#include <vector>

#include "sampling/draw.h"

namespace forerun {

// Returns what draw() gives, or -1 if the logits have a NaN or no finite peak.
int sample(const Kernels& kernels, Logits logits, const Filters& filters, NoiseKey key);

using RankedLogprob = std::tuple<int, double, int>;  // token, logprob, rank from 1

// Returns the logprob of `token`, then those of the `top` best, or none if no draw is possible.
std::vector<RankedLogprob> logprobs(const Kernels& kernels, Logits logits, int token, int top);

}  // namespace forerun
