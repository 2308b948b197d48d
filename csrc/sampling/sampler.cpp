#include "sampling/sampler.h"

#include <algorithm>
#include <limits>

#include "runtime/float_mode.h"
#include "runtime/plan.h"

namespace forerun {
namespace {

// Returns the best `count` tokens with finite logits; of a full list, the last is the worst.
std::vector<Cut> best_tokens(const Kernels& kernels, Logits logits, size_t count) {
  std::vector<Cut> best;
  if (count == 0) return best;
  float floor = -std::numeric_limits<float>::infinity();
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

// Holds what draw() asks of a row.
struct LogitRow {
  const Kernels& kernels;
  Logits logits;
  NoiseKey key;

  float logit(int token) const { return logits.values[token]; }
  Cut best(int64_t count) const {
    if (count >= logits.size) return all_finite();
    const std::vector<Cut> found = best_tokens(kernels, logits, size_t(count));
    return int64_t(found.size()) == count ? found.back() : all_finite();
  }
  double mass(Cut cut, float peak, float sharpness) const {
    return kernels.mass(logits, cut, peak, sharpness);
  }
  int noisy_argmax(Cut cut, int top, float sharpness) const {
    return kernels.noisy_argmax(logits, cut, top, sharpness, key);
  }
};

}  // namespace

int sample(const Kernels& kernels, Logits logits, const Filters& filters, NoiseKey key) {
  require(filters.temperature >= 1e-30 && filters.min_p >= 0 && filters.min_p <= 1 &&
              filters.top_p > 0 && filters.top_p <= 1,
          "temperature, min_p or top_p is out of range");
  const IeeeMode mode;
  const int top = kernels.argmax(logits);
  return top < 0 ? -1 : draw(LogitRow{kernels, logits, key}, top, filters);
}

std::vector<RankedLogprob> logprobs(const Kernels& kernels, Logits logits, int token, int top) {
  require(token >= 0 && token < logits.size && top >= 0, "a token id or count is out of range");
  const IeeeMode mode;
  const int first = kernels.argmax(logits);
  if (first < 0) return {};
  const float peak = logits.values[first];
  const double log_mass = natural_log(kernels.mass(logits, all_finite(), peak, 1));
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
