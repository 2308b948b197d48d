// Runs a recorded plan without Python, so that it can be cross-compiled, emulated or sanitized.
// Reads what tests/replaying.py writes, and writes each step's logits and all that is made of them.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string>

#include "runtime/isa.h"
#include "runtime/program.h"
#include "sampling/noise.h"
#include "sampling/sampler.h"
#include "speculation/suffix_index.h"

using namespace forerun;

#if defined(ONLY_ISA)
namespace forerun::ONLY_ISA {
extern const Kernels kKernels;
}
#endif

namespace {

// Each field is its length in bytes, and then those.
template <class Item>
std::vector<Item> read() {
  int64_t bytes = 0;
  require(std::fread(&bytes, sizeof bytes, 1, stdin) == 1, "the input ends early");
  std::vector<Item> items(bytes / sizeof(Item));
  require(std::fread(items.data(), 1, bytes, stdin) == size_t(bytes), "the input ends early");
  return items;
}

template <class Item>
void write(const Item& item) {
  std::fwrite(&item, sizeof item, 1, stdout);
}

void write_row(const Kernels& kernels, Logits logits, int pick, int position) {
  std::fwrite(logits.values, sizeof(float), logits.size, stdout);
  write(pick);
  write(int32_t(sample(kernels, logits, {0.8, 0.01, 50, 0.9}, noise_key(7, 0, position))));
  require(pick >= 0, "the logits are not finite");
  write(std::get<1>(logprobs(kernels, logits, pick, 0).at(0)));
  write(kernels.best_scale(logits.values, kBlockValues, -8, 7));
}

// Few distinct tokens, so that there are matches. Only the sanitizers look at this.
void draft_from(const std::vector<int32_t>& picks, SuffixIndex& own, SuffixIndex& past) {
  std::vector<int32_t> tokens;
  for (int32_t pick : picks) tokens.push_back(pick % 3);
  own.extend(tokens);
  own.continuation(past, {24, 15, 4, 0.02});
  past.extend(tokens);
  past.drop_oldest(past.size() / 3);
}

void replay() {
#if defined(ONLY_ISA)
  const Kernels& kernels = ONLY_ISA::kKernels;
#else
  const Kernels& kernels = kernels_for(supported_isas()[0]);
  std::fprintf(stderr, "%s", supported_isas()[0].c_str());
#endif
  const auto sizes = read<int64_t>();  // named in order below
  Plan plan;
  plan.rows = sizes[0];
  plan.scratch_bytes = sizes[1];
  const int64_t logits_index = sizes[2], num_weights = sizes[3], num_steps = sizes[4];
  const int64_t num_groups = sizes[5], num_pages = sizes[6];
  std::vector<uint16_t> cache(sizes[7], 0xffff);
  std::vector<float> states(2 * sizes[8], std::nanf(""));
  if (!states.empty()) plan.states = {states.data(), 2, sizes[8]};
  bind_caches(plan, read<Cache>(), kSlabPositions, cache.data(), int64_t(cache.size()));
  plan.buffers = read<Buffer>();
  plan.instructions = read<Instruction>();
  plan.tasks = read<Task>();
  plan.waits = read<int64_t>();
  plan.event_sizes = read<int64_t>();
  std::vector<std::vector<uint8_t>> weights(num_weights);
  std::vector<std::vector<uint16_t>> grids;
  for (auto& data : weights) {
    data = read<uint8_t>();
    const auto name = read<char>();
    const auto shape = read<int64_t>();
    const Format* format = kernels.find_format(std::string(name.begin(), name.end()).c_str());
    const uint16_t* grid = grids.emplace_back(read<uint16_t>()).data();
    plan.weights.push_back({data.data(), format, shape[0], shape[1], grid});
    plan.weight_bytes.push_back(int64_t(data.size()));
  }

  const Buffer logits = plan.buffers[logits_index];
  std::vector<uint8_t> scratch(plan.scratch_bytes, 0xff);
  Span span = {{}, 0, {}, 0};
  std::vector<int64_t> pages(num_pages);
  std::iota(pages.begin(), pages.end(), 0);
  span.page_tables.assign(num_groups, pages);
  Program program(kernels, std::move(plan));
  Pool pool(3);
  SuffixIndex own, past;
  for (int64_t step = 0; step < num_steps; ++step, span.start += span.num_outputs) {
    span.tokens = read<int64_t>();
    span.num_outputs = int64_t(span.tokens.size());
    // Up to three rows of each step are replayed from the log in the next, after a snapshot.
    const int64_t from = span.state.target_position;
    const int64_t to = greater(span.start, span.start + span.num_outputs - 3);
    span.state = {step ? 0 : kAbsent, 0, from, to};
    span.snapshots.assign(to > from, {from + 1, 1});
    const auto picks = program.run(pool, {span}, scratch.data(), int64_t(scratch.size()));
    for (int row = 0; row < span.num_outputs; ++row) {
      const auto* values =
          reinterpret_cast<const float*>(&scratch[logits.offset + row * logits.stride]);
      write_row(kernels, {values, int(logits.width)}, picks[row], int(span.start + row));
    }
    draft_from(picks, own, past);
  }
}

}  // namespace

int main() {
  try {
    replay();
  } catch (const std::invalid_argument& refusal) {
    std::fputs(refusal.what(), stderr);
    return 2;
  }
}
