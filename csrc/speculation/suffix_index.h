// Defines a counted suffix tree that is never built: a node is the set of places where its tokens
// occur.
//
// Hash chains lead from the last 1, 2 and 4 tokens to their earlier occurrences. So adding a token
// takes constant time and about 30 bytes, where an explicit tree takes a node for each depth.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace forerun {

class SuffixIndex {
 public:
  struct Bounds {
    int depth;          // of a match
    int length;         // of the continuation
    double factor;      // ... which is also at most this times the match
    double min_chance;  // that all of it is right
  };
  using Continuation = std::pair<std::vector<int32_t>, std::vector<double>>;  // with confidences

  // Appends tokens. A negative token separates texts: no match or continuation crosses it.
  void extend(const std::vector<int32_t>& tokens);
  void drop_oldest(int64_t count);
  int64_t size() const { return int64_t(tokens_.size()) - begin_; }
  int64_t bytes() const;

  // Returns what usually followed this index's own last tokens, here and in `other`.
  Continuation continuation(const SuffixIndex& other, const Bounds& bounds) const;

 private:
  static constexpr int kOrders = 3;  // Chain i is keyed by 2^i tokens.
  struct Occurrence {
    const SuffixIndex* index;
    int32_t next;  // the position of the token that followed
    int32_t matched;
  };

  size_t slot_of(const int32_t* end, int order) const;
  void link(int32_t position);
  void rebuild();
  void find(const int32_t* end, int depth, int order, std::vector<Occurrence>& found) const;

  std::vector<int32_t> tokens_;
  int32_t begin_ = 0;                       // Tokens before it are dropped, but not yet freed.
  std::vector<int32_t> latest_[kOrders];    // by slot: a position, or -1
  std::vector<int32_t> previous_[kOrders];  // by position: an earlier one of the same slot, or -1
};

}  // namespace forerun
