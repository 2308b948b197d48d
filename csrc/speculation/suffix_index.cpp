#include "speculation/suffix_index.h"

#include <algorithm>
#include <cmath>

#include "runtime/plan.h"

namespace forerun {
namespace {

constexpr int kMostVisits = 48;  // The latest occurrences stand for all, which bounds the time.
// An occurrence votes with the weight matched^1.5, against this much for a token never seen there.
constexpr double kUnseenWeight = 3;

}  // namespace

void SuffixIndex::extend(const std::vector<int32_t>& tokens) {
  require(tokens_.size() + tokens.size() <= size_t(1) << 30, "a suffix index is too large");
  const int32_t first = int32_t(tokens_.size());
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  if (tokens_.size() > 2 * latest_[0].size()) return rebuild();
  for (int32_t position = first; position < int32_t(tokens_.size()); ++position) link(position);
}

void SuffixIndex::drop_oldest(int64_t count) {
  require(count >= 0 && count <= size(), "a suffix index has fewer tokens than are to be dropped");
  begin_ += int32_t(count);
  if (begin_ > size()) rebuild();
}

int64_t SuffixIndex::bytes() const {
  size_t items = tokens_.capacity();
  for (int order = 0; order < kOrders; ++order) {
    items += latest_[order].capacity() + previous_[order].capacity();
  }
  return int64_t(items * sizeof(int32_t));
}

size_t SuffixIndex::slot_of(const int32_t* end, int order) const {
  uint64_t hash = 0;
  for (int back = 1; back <= 1 << order; ++back) {
    hash = (hash + uint32_t(end[-back])) * 0x9e3779b97f4a7c15;
  }
  return hash >> 32 & (latest_[order].size() - 1);
}

void SuffixIndex::link(int32_t position) {
  for (int order = 0; order < kOrders; ++order) {
    int32_t earlier = -1;
    if (position + 1 >= 1 << order) {
      earlier = std::exchange(latest_[order][slot_of(&tokens_[position] + 1, order)], position);
    }
    previous_[order].push_back(earlier);
  }
}

void SuffixIndex::rebuild() {
  tokens_ = std::vector<int32_t>(tokens_.begin() + begin_, tokens_.end());
  begin_ = 0;
  size_t slots = 256;
  while (slots < tokens_.size()) slots *= 2;
  for (int order = 0; order < kOrders; ++order) {
    latest_[order] = std::vector<int32_t>(slots, -1);
    previous_[order] = std::vector<int32_t>();
  }
  for (int32_t position = 0; position < int32_t(tokens_.size()); ++position) link(position);
}

// Adds the occurrences of at least 2^order of the `depth` tokens before `end`.
void SuffixIndex::find(const int32_t* end, int depth, int order,
                       std::vector<Occurrence>& found) const {
  if (size() == 0 || depth < 1 << order) return;
  int32_t position = latest_[order][slot_of(end, order)];
  for (int visits = 0; position >= begin_ && visits < kMostVisits; ++visits) {
    const int most = lesser(depth, position + 1 - begin_);
    int matched = 0;
    while (matched < most && tokens_[position - matched] == end[-1 - matched]) ++matched;
    if (matched >= 1 << order && position + 1 < int32_t(tokens_.size())) {
      found.push_back({this, position + 1, matched});
    }
    position = previous_[order][position];
  }
}

SuffixIndex::Continuation SuffixIndex::continuation(const SuffixIndex& other,
                                                    const Bounds& bounds) const {
  require(bounds.depth >= 1 && bounds.depth <= 4096 && bounds.length >= 0 && bounds.length <= 4096,
          "a depth or length is out of range");
  const int depth = int(lesser<int64_t>(bounds.depth, size()));
  std::vector<Occurrence> node;
  for (int order = kOrders - 1; order >= 0 && node.empty(); --order) {
    find(tokens_.data() + tokens_.size(), depth, order, node);
    other.find(tokens_.data() + tokens_.size(), depth, order, node);
  }
  int longest = 0;
  for (const Occurrence& each : node) longest = greater(longest, each.matched);

  Continuation result;
  auto& [drafted, confidences] = result;
  // Past this index's end the text goes on with the draft itself, so that a loop is followed round.
  const auto next_of = [&](const Occurrence& each) {
    const int64_t beyond = each.next - int64_t(each.index->tokens_.size());
    if (beyond < 0) return each.index->tokens_[each.next];
    return each.index == this ? result.first[beyond] : -1;
  };
  std::vector<std::pair<int32_t, double>> votes;
  for (double chance = 1; int(drafted.size()) < bounds.length &&
                          double(drafted.size() + 1) <= bounds.factor * longest;) {
    votes.clear();
    double total = kUnseenWeight;
    for (const Occurrence& each : node) {
      const int32_t token = next_of(each);
      const double weight = each.matched * std::sqrt(each.matched);
      auto vote =
          std::find_if(votes.begin(), votes.end(), [&](auto v) { return v.first == token; });
      if (vote == votes.end()) vote = votes.insert(vote, {token, 0});
      vote->second += weight;
      total += weight;
    }
    const auto winner = std::max_element(votes.begin(), votes.end(),
                                         [](auto a, auto b) { return a.second < b.second; });
    if (winner == votes.end() || winner->first < 0) break;
    if ((chance *= winner->second / total) < bounds.min_chance) break;
    const auto differs = [&](const Occurrence& each) { return next_of(each) != winner->first; };
    node.erase(std::remove_if(node.begin(), node.end(), differs), node.end());
    for (Occurrence& each : node) each = {each.index, each.next + 1, each.matched + 1};
    drafted.push_back(winner->first);
    confidences.push_back(winner->second / total);
  }
  return result;
}

}  // namespace forerun
