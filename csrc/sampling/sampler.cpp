#include "sampling/sampler.h"

#include <algorithm>
#include <limits>

#include "kernels/scalar_math.h"
#include "runtime/float_mode.h"
#include "runtime/plan.h"

namespace forerun {
namespace {

constexpr int32_t kLastToken = std::numeric_limits<int32_t>::max();
constexpr Cut kAllFinite = {-std::numeric_limits<float>::infinity(), -1};

bool ranks_before(const Cut& a, const Cut& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

// Returns the best `count` tokens with finite logits; of a full list, the last is the worst.
std::vector<Cut> best_tokens(const Kernels& kernels, Logits logits, size_t count) {
  std::vector<Cut> best;
  if (count == 0) return best;
  float floor = kAllFinite.logit;
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + (count - 1), best.end(), ranks_before);
    best.resize(count);
    floor = best.back().logit;
  };
  for (int token = 0; (token = kernels.next_above(logits, token, floor)) < logits.size; ++token) {
    best.push_back({logits.values[token], token});
    if (best.size() == 2 * count) trim();
  }
  if (best.size() >= count) trim();
  return best;
}

}  // namespace

int sample(const Kernels& kernels, Logits logits, const Filters& filters, NoiseKey key) {
  require(filters.temperature >= 1e-30 && filters.min_p >= 0 && filters.min_p <= 1 &&
              filters.top_p > 0 && filters.top_p <= 1,
          "temperature, min_p or top_p is out of range");
  const IeeeMode mode;
  const int top = kernels.argmax(logits);
  if (top < 0) return -1;
  const float peak = logits.values[top];
  const float sharpness = float(1 / std::min(filters.temperature, 1e30));

  Cut cut = kAllFinite;
  if (filters.min_p > 1e-300) {
    const double floor = peak + natural_log(filters.min_p) / sharpness;
    cut = {float(std::max<double>(floor, std::numeric_limits<float>::lowest())), kLastToken};
  }
  if (filters.top_k > 0 && filters.top_k < logits.size) {
    const std::vector<Cut> best = best_tokens(kernels, logits, size_t(filters.top_k));
    if (int64_t(best.size()) == filters.top_k && ranks_before(best.back(), cut)) cut = best.back();
  }
  if (filters.top_p == 1) return kernels.noisy_argmax(logits, cut, top, sharpness, key);

  // A token is in the nucleus if those ranked before it hold less than top_p of the mass. If the
  // winner is not, the nucleus lies among those, and so does its own winner under the same noise.
  const double limit = filters.top_p * kernels.mass(logits, cut, peak, sharpness);
  for (;;) {
    const int winner = kernels.noisy_argmax(logits, cut, top, sharpness, key);
    cut = {logits.values[winner], winner - 1};
    if (winner == top || kernels.mass(logits, cut, peak, sharpness) < limit) return winner;
  }
}

std::vector<RankedLogprob> logprobs(const Kernels& kernels, Logits logits, int token, int top) {
  require(token >= 0 && token < logits.size && top >= 0, "a token id or count is out of range");
  const IeeeMode mode;
  const int first = kernels.argmax(logits);
  if (first < 0) return {};
  const float peak = logits.values[first];
  const double log_mass = natural_log(kernels.mass(logits, kAllFinite, peak, 1));
  const auto logprob_of = [&](float logit) { return double(logit) - peak - log_mass; };

  const Cut own = {logits.values[token], token};
  std::vector<RankedLogprob> found = {{token, logprob_of(own.logit), kernels.count(logits, own)}};
  std::vector<Cut> best = best_tokens(kernels, logits, size_t(top));
  std::sort(best.begin(), best.end(), ranks_before);
  for (const Cut& entry : best) {
    found.emplace_back(entry.token, logprob_of(entry.logit), int(found.size()));
  }
  return found;
}

}  // namespace forerun
