// Defines a block's passes over a row of logits, with the results of kernels/logits.h.
#pragma once

#include "gpu/row_sums.h"
#include "sampling/draw.h"
#include "sampling/noise.h"

namespace forerun::gpu {

// Returns combine(a, b) over all threads' values, to each of them. The order must not matter.
template <class Value, class Combine>
FORERUN_INLINE Value over_block(Value value, Combine combine) {
  using Words = Array<int32_t, sizeof(Value) / sizeof(int32_t)>;
  FORERUN_NO_UNROLL
  for (int half = kWarpLanes / 2; half > 0; half /= 2) {
    Words words = bit_cast<Words>(value);
    unrolled<sizeof(Value) / sizeof(int32_t)>([&](int i) { words[i] = exchange(words[i], half); });
    value = combine(value, bit_cast<Value>(words));
  }
  Value* of_warps = reinterpret_cast<Value*>(work_area());
  if (lane_index() == 0) of_warps[warp_index()] = value;
  sync_block();
  value = of_warps[0];
  FORERUN_NO_UNROLL
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warps[warp]);
  sync_block();
  return value;
}

// A LogitRow notes the peak of each run of logits. A filter keeps few tokens, so the passes after
// the argmax skip most runs. All threads make each call, and all get its result.
class LogitRow {
 public:
  // `tokens` has each logit's token, which its noise follows, unless that is its place.
  FORERUN_INLINE LogitRow(const float* values, int size, const int32_t* tokens, NoiseKey key)
      : values_(values), tokens_(tokens), size_(size), key_(key) {}

  FORERUN_INLINE float logit(int place) const { return values_[place]; }
  FORERUN_INLINE int token_at(int place) const { return tokens_ ? tokens_[place] : place; }

  // Returns the first place with the largest logit, or -1 if that is infinite or there is a NaN.
  FORERUN_INLINE int argmax() const {
    using Four = Array<float, 4>;
    Cut best = {-kInfinity, -1};
    FORERUN_NO_UNROLL
    for (int run = warp_index(); run < runs(); run += kWarps) {
      float peak = -kInfinity;
      in_batches<kMassRun / 4 / kWarpLanes>(
          run * kMassRun / 4 + lane_index(), (end_of(run) + 3) / 4, kWarpLanes,
          [&](int quad) { return load<Four>(values_ + 4 * quad); },
          [&](int quad, const Four& four) {
            unrolled<4>([&](int i) {
              if (4 * quad + i >= size_) return;
              const float own = four[i] == four[i] ? four[i] : kInfinity;
              if (own > best.logit) best = {own, 4 * quad + i};
              peak = greater(peak, own);
            });
          });
      peak = largest_over<kWarpLanes>(peak);
      if (lane_index() == 0) peaks()[run] = peak;
    }
    best = over_block(best, [](Cut a, Cut b) { return ranks_before(b, a) ? b : a; });
    return best.logit == kInfinity ? -1 : best.token;
  }

  // Bisects among all cuts, in their order. One keeps at most a token more than the next.
  FORERUN_INLINE Cut best(int64_t wanted) const {
    const auto cut_at = [](uint64_t rank) {
      const uint32_t bits = uint32_t(rank >> 31);
      return Cut{bit_cast<float>(bits >> 31 ? bits & 0x7fffffff : ~bits),
                 int32_t(~rank & kLastToken)};
    };
    const uint64_t first = uint64_t(~bit_cast<uint32_t>(kLowestLogit)) << 31;
    uint64_t low = first, high = uint64_t(0xff800000) << 31, middle = first;
    FORERUN_NO_UNROLL
    for (; high - low > 1; middle = low + (high - low) / 2) {
      const int kept = count(cut_at(middle), wanted);
      if (kept == wanted) break;
      (kept > wanted ? low : high) = middle;
    }
    return cut_at(middle);
  }

  FORERUN_INLINE double mass(Cut cut, float peak, float sharpness) const {
    float* sums = peaks() + runs();
    FORERUN_NO_UNROLL
    for (int pair = 2 * warp_index(); pair < runs(); pair += 2 * kWarps) {
      const int run = pair + lane_index() / kLogicalLanes;
      float sum = 0;
      if (run < runs()) {
        each_kept<kLogicalLanes>(run, cut,
                                 [&](int, float own) { sum += exp((own - peak) * sharpness); });
      }
      sum = sum_over<kLogicalLanes>(sum);
      if (run < runs() && lane_index() % kLogicalLanes == 0) sums[run] = sum;
    }
    sync_block();
    double total = 0;
    FORERUN_NO_UNROLL
    for (int run = 0; run < runs() && thread_index() == 0; ++run) {
      if (sums[run] > 0) total += sums[run];
    }
    return over_block(total, [](double a, double b) { return a + b; });
  }

  // Gaming cards are slow in float64, so a bound on each token's noise rules out nearly all first.
  FORERUN_INLINE int noisy_argmax(Cut cut, int top, float sharpness) const {
    struct Scored {
      double score;
      int64_t place;
    };
    const auto better = [](Scored a, Scored b) {
      return b.score > a.score || (b.score == a.score && b.place < a.place) ? b : a;
    };
    const float peak = values_[top];
    Scored best = {gumbel(noise_bits(key_, uint32_t(token_at(top)))), top};
    float floor = float(best.score);
    FORERUN_NO_UNROLL
    for (int run = warp_index(); run < runs(); run += kWarps) {
      uint32_t contenders = 0;  // a bit for each of this thread's places in the run
      each_kept<kWarpLanes>(run, cut, [&](int place, float own) {
        const uint32_t bits = noise_bits(key_, uint32_t(token_at(place)));
        const float most = most_noise(to_float(bit_cast<int32_t>(to_float(int32_t(bits >> 1)))));
        contenders |= uint32_t((own - peak) * sharpness + most >= floor)
                      << place % kMassRun / kWarpLanes;
      });
      FORERUN_NO_UNROLL
      for (int place = run * kMassRun + lane_index(); contenders; place += kWarpLanes) {
        if (contenders & 1) {
          const double noise = gumbel(noise_bits(key_, uint32_t(token_at(place))));
          best = better(best, {(double(values_[place]) - peak) * sharpness + noise, place});
          floor = float(best.score);
        }
        contenders >>= 1;
      }
      floor = largest_over<kWarpLanes>(floor);
    }
    return int(over_block(best, better).place);
  }

 private:
  static FORERUN_INLINE float* peaks() { return work_floats() + kCombinedBytes / sizeof(float); }
  FORERUN_INLINE int runs() const { return (size_ + kMassRun - 1) / kMassRun; }
  FORERUN_INLINE int end_of(int run) const { return lesser((run + 1) * kMassRun, size_); }

  // Calls body(place, logit) for those of a run that a cut keeps. So many `Lanes` share them.
  template <int Lanes, class Body>
  FORERUN_INLINE void each_kept(int run, Cut cut, Body body) const {
    if (peaks()[run] < cut.logit) return;
    in_batches<8>(
        run * kMassRun + lane_index() % Lanes, end_of(run), Lanes,
        [&](int place) { return values_[place]; },
        [&](int place, float own) {
          if (!ranks_before(cut, {own, place})) body(place, own);
        });
  }

  // Returns how many tokens a cut keeps, or any number above `most` if they are more.
  FORERUN_INLINE int count(Cut cut, int64_t most) const {
    const auto add = [](int a, int b) { return a + b; };
    int own = 0;
    each_index(runs(), [&](int run) { own += peaks()[run] > cut.logit; });
    if (const int least = over_block(own, add); least > most) return least;
    own = 0;
    FORERUN_NO_UNROLL
    for (int run = warp_index(); run < runs(); run += kWarps) {
      each_kept<kWarpLanes>(run, cut, [&](int, float) { ++own; });
    }
    return over_block(own, add);
  }

  const float* const values_;
  const int32_t* const tokens_;
  const int size_;
  const NoiseKey key_;
};

}  // namespace forerun::gpu
