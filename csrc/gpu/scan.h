// Computes SCAN, in the order of ops/scan.h. A block takes one head through a span. A thread holds
// one value feature of the state, for the even or for the odd features of the key.
#pragma once

#include "gpu/recurrence.h"
#include "gpu/row_sums.h"
#include "gpu_model.h"

namespace forerun::gpu {

class Scan {
 public:
  static FORERUN_INLINE void run(const Frame& frame, const Instruction& op) {
    const int heads = int(frame.buffers[op.second].width);
    const int size = int(round_up(op.size, kStrip)), depth = int(round_up(op.depth, 16));
    FORERUN_NO_UNROLL
    for (int job = block_index(); job < num_spans(frame) * heads; job += num_blocks()) {
      const HeadSpan own(frame, op, job / heads, job % heads, size * depth, kValue + size + depth);
      FORERUN_NO_UNROLL
      for (int first = 0; first < size; first += kFeatures) {
        Scan rule(frame, op, own, job % heads, first, size, depth);
        own.run(rule);
      }
    }
  }

  FORERUN_INLINE void load(const float* state) {
    each_value([&](float& value, int place) { value = state ? state[place] : 0; });
  }

  FORERUN_INLINE void store(float* state) {
    each_value([&](float& value, int place) { state[place] = value; });
  }

  // Each warp prepares a token, and then all go through those.
  FORERUN_INLINE void advance(int begin, int end, bool logs) {
    Token* tokens = reinterpret_cast<Token*>(work_area());
    FORERUN_NO_UNROLL
    for (; begin < end; begin += kWarps) {
      // Earlier features must have replayed the log before it is written again.
      const bool writes_log = logs && first_ + kFeatures >= size_;
      if (begin + warp_index() < end)
        prepare(begin + warp_index(), writes_log, tokens[warp_index()]);
      sync_block();
      FORERUN_NO_UNROLL
      for (int i = 0; i < lesser(end - begin, kWarps) && has_feature(); ++i) {
        take(tokens[i], own_.row_at(begin + i));
      }
      sync_block();
    }
  }

 private:
  static constexpr int kStrip = 32, kDecay = 0, kStrength = 1, kValue = 16;
  static constexpr int kFeatures = kThreads / 2, kQuads = kStateDepth / 8;
  using Quad = Array<float, 4>;

  struct Token {
    Quad keys[2][kQuads], queries[2][kQuads];  // the even features, and the odd
    float values[kFeatures], decay, strength;
  };
  static_assert(kWarps * sizeof(Token) <= kWorkBytes);

  FORERUN_INLINE Scan(const Frame& frame, const Instruction& op, const HeadSpan& own, int head,
                      int first, int size, int depth)
      : frame_(frame), op_(op), own_(own), head_(head), first_(first), size_(size), depth_(depth) {}

  FORERUN_INLINE int half() const { return thread_ / kLogicalLanes % 2; }
  FORERUN_INLINE int place() const {
    return thread_ / kWarpLanes * kLogicalLanes + thread_ % kLogicalLanes;
  }
  FORERUN_INLINE bool has_feature() const { return first_ + place() < size_; }
  FORERUN_INLINE bool is_delta() const { return op_.strengths != kAbsent; }
  FORERUN_INLINE float of_head(int64_t weight) const {
    return frame_.weights[weight].vector()[head_];
  }

  template <class Body>
  FORERUN_INLINE void each_quad(Body body) const {
    unrolled<kQuads>([&](int quad) {
      if (8 * quad < depth_) body(quad);
    });
  }

  // Calls body(a value of the state, its place in a slot) for each.
  template <class Body>
  FORERUN_INLINE void each_value(Body body) {
    if (!has_feature()) return;
    const int feature = first_ + place();
    const int first = (feature / kStrip * depth_ + half()) * kStrip + feature % kStrip;
    each_quad([&](int quad) {
      unrolled<4>([&](int i) { body(state_[quad][i], first + (8 * quad + 2 * i) * kStrip); });
    });
  }

  static FORERUN_INLINE void put(Quad (&halves)[2][kQuads], int feature, float value) {
    halves[feature % 2][feature / 8][feature / 2 % 4] = value;
  }

  FORERUN_INLINE void prepare(int position, bool writes_log, Token& token) const {
    const int row = own_.row_at(position), lane = lane_index();
    if (row < 0) {
      const float* entry = own_.replayed(position);
      for (int i = lane; i < depth_; i += kWarpLanes) put(token.keys, i, entry[kValue + size_ + i]);
      for (int i = lane; i < lesser(size_ - first_, kFeatures); i += kWarpLanes) {
        token.values[i] = entry[kValue + first_ + i];
      }
      if (lane == 0) token.decay = entry[kDecay], token.strength = entry[kStrength];
      return;
    }
    float* entry = writes_log ? own_.logged(position) : nullptr;
    // Half of the warp takes the key, and half the query.
    const int depth = int(op_.depth), size = int(op_.size);
    const float* source =
        frame_.row_of(half() ? op_.queries : op_.keys, row) + int(of_head(op_.table));
    const float squares = ordered_sum(depth, [&](int i) { return source[i] * source[i]; });
    const float factor =
        is_delta() ? 1.0f / square_root((squares + 1e-6f) * (half() ? float(depth) : 1)) : 1;
    for (int i = lane % kLogicalLanes; i < depth_; i += kLogicalLanes) {
      const float value = (i < depth ? source[i] : 0) * factor;
      put(half() ? token.queries : token.keys, i, value);
      if (entry && !half()) entry[kValue + size_ + i] = value;
    }
    const float* values = frame_.row_of(op_.input, row) + head_ * size;
    for (int i = lane; i < size_; i += kWarpLanes) {
      const float value = i < size ? values[i] : 0;
      if (i >= first_ && i < first_ + kFeatures) token.values[i - first_] = value;
      if (entry) entry[kValue + i] = value;
    }
    if (lane > 0) return;
    float step = softplus(frame_.row_of(op_.second, row)[head_] + of_head(op_.bias));
    if (!is_delta()) step = lesser(greater(step, float(op_.epsilon)), float(op_.scalar));
    token.decay = exp(step * of_head(op_.weight));
    token.strength = is_delta()
                         ? activate(Activation::kSigmoid, frame_.row_of(op_.strengths, row)[head_])
                         : step;
    if (entry) entry[kDecay] = token.decay, entry[kStrength] = token.strength;
  }

  // Takes the state one token further. A replayed one has no query, and its result is not used.
  FORERUN_HOT void take(const Token& token, int row) {
    const float decay = token.decay, value = token.values[place()];
    float recalled = 0, result = is_delta() || half() ? 0 : value * of_head(op_.gate);
    if (is_delta()) {
      each_quad([&](int quad) {
        const Quad key = gpu::load<Quad>(&token.keys[half()][quad]);
        unrolled<4>([&](int i) { recalled = fma(state_[quad][i], key[i], recalled); });
      });
    }
    const float update =
        (value - (recalled + exchange(recalled, kLogicalLanes)) * decay) * token.strength;
    each_quad([&](int quad) {
      const Quad key = gpu::load<Quad>(&token.keys[half()][quad]);
      const Quad query = gpu::load<Quad>(&token.queries[half()][quad]);
      unrolled<4>([&](int i) {
        state_[quad][i] = fma(update, key[i], state_[quad][i] * decay);
        result = fma(state_[quad][i], query[i], result);
      });
    });
    result += exchange(result, kLogicalLanes);
    if (row < 0 || half() || first_ + place() >= op_.size) return;
    frame_.row_of(op_.output, row)[head_ * op_.size + first_ + place()] = result;
  }

  const Frame& frame_;
  const Instruction& op_;
  const HeadSpan& own_;
  const int head_, first_, size_, depth_;  // The last two are padded.
  const uint32_t thread_ = thread_index();
  float state_[kQuads][4];
};

}  // namespace forerun::gpu
