// What the runtime and the kernels know of each other. Nothing here depends on an instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "layout.h"

namespace forerun {

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }
template <class Number>
constexpr Number lesser(Number a, Number b) {
  return b < a ? b : a;
}
template <class Number>
constexpr Number greater(Number a, Number b) {
  return b > a ? b : a;
}

// The spare row keeps the sums of neighbouring panels out of the same cache sets.
using PanelSums = float[kTileRows + 1][kPanelChannels];

// Panels of one format and length, each to be multiplied with the same staged tile.
struct PanelGroup {
  const uint8_t* panels[kStreams];
  int count, blocks;
};

// How a matrix is stored, and the kernels that read it.
struct Format {
  const char* name;
  int64_t encoding;  // of the staged activations that it is multiplied with
  int64_t zero_point;
  int64_t unit_blocks;  // that share a header
  int64_t unit_bytes;   // for all channels of a panel
  int runs;             // of panels that a product of few rows reads side by side, up to kStreams
  // sums[i][row][channel] += panel i times one staged tile of `rows` rows.
  void (*multiply)(const PanelGroup&, const void* tile, int rows, PanelSums* sums);
  // One channel of a panel, as blocks * kBlockValues floats.
  void (*decode)(const uint8_t* panel, int channel, int blocks, float* values);
};

// A matrix in panels or, with no format, a plain float32 vector of `columns` values.
struct Weight {
  const uint8_t* data;
  const Format* format;
  int64_t channels, columns;

  int blocks() const { return int(divide_up(columns, kBlockValues)); }
  int64_t panel_bytes() const {
    return divide_up(blocks(), format->unit_blocks) * format->unit_bytes;
  }
  const uint8_t* panel_of(int64_t channel) const {
    return data + channel / kPanelChannels * panel_bytes();
  }
  const float* vector() const { return reinterpret_cast<const float*>(data); }
};

// A LINEAR task's channels, cut into equal runs that are read side by side, a panel at a time.
struct PanelRuns {
  int begin, channels;  // of the first run

  PanelRuns(const Task& task, bool is_gated, int row_end, int most)
      : begin(int(task.column_begin)) {
    // More rows take longer over each weight, and then further streams only crowd the cache.
    const int streams = row_end - task.row_begin > most / 2 ? 2 : most;
    const int64_t panels = divide_up(task.column_end - begin, kPanelChannels);
    channels = int(divide_up(panels, is_gated ? streams / 2 : streams)) * kPanelChannels;
  }
  int first_end() const { return begin + channels; }
};

// float16 [layer][head][slab]{keys [feature][position], values [position][feature]}. A sequence
// mostly gets consecutive pages, and then one head's keys and values are one run of memory.
struct KvCache {
  uint16_t* data;
  int64_t pages, page_size, layers, heads, head_dim;

  int64_t padded_dim() const { return round_up(head_dim, 16); }
  int64_t key_halves() const { return padded_dim() * kSlabPositions; }
  int64_t slab_halves() const { return layers * heads * 2 * key_halves(); }
  int64_t slabs_per_page() const { return page_size / kSlabPositions; }
  // The values follow these keys, key_halves() on.
  uint16_t* keys(int64_t slab, int64_t layer, int64_t head) const {
    return data + ((layer * heads + head) * pages * slabs_per_page() + slab) * 2 * key_halves();
  }
};

struct Row {
  int32_t token, position;
  const int64_t* slabs;  // of its sequence, by position / kSlabPositions
  bool uses_long_rope;
};

// All that a task can see.
struct Frame {
  const Buffer* buffers;
  const Weight* weights;
  KvCache cache;
  uint8_t* scratch;
  const Row* rows;
  const int32_t* selected;  // indices into `rows`
  int32_t* picks;           // one for each selected row
  int num_rows, num_selected;

  float* row_of(int64_t buffer, int64_t row) const {
    return reinterpret_cast<float*>(scratch + buffers[buffer].offset +
                                    row * buffers[buffer].stride);
  }
  int rows_in(int64_t buffer) const { return buffers[buffer].selected ? num_selected : num_rows; }
};

// Tokens rank by falling logit, then by rising id. A cut keeps those up to and including its own.
struct Cut {
  float logit;
  int32_t token;
};

struct Logits {
  const float* values;
  int size;
};

struct NoiseKey {
  uint32_t first, second;
};

// One instruction set's kernels.
struct Kernels {
  const Format* formats;
  int num_formats;
  void (*run_task)(const Frame&, const Instruction&, const Task&);
  // The first token with the largest logit, or -1 if there is a NaN or that logit is infinite.
  int (*argmax)(Logits);
  // The sum of exp((logit - peak) * sharpness) over the tokens that the cut keeps.
  double (*mass)(Logits, Cut, float peak, float sharpness);
  int (*count)(Logits, Cut);
  // The first token from `from` on whose logit exceeds `floor`, or the size if there is none.
  int (*next_above)(Logits, int from, float floor);
  // argmax(logit * sharpness + noise) over the tokens that the cut keeps; `top` is one of them.
  int (*noisy_argmax)(Logits, Cut, int top, float sharpness, NoiseKey);
  // The scale with which codes in [least, most] fit `size` values best.
  float (*best_scale)(const float* values, int size, int least, int most);
  // Reads memory as `streams` interleaved runs, and returns a checksum so that the reads happen.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams, bool prefetch);
  // Multiplies and adds as for weights of so many bits, and returns how often it did.
  int64_t (*multiply_adds)(int bits, int64_t rounds);
};

}  // namespace forerun
