// Declares what the runtime and the kernels know of each other. Nothing here depends on an
// instruction set.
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

// Holds each row's total, and kOpenSums floats further on its sum of the segment that is under way.
// The spare row keeps the sums of neighbouring panels out of the same cache sets.
using PanelSums = float[2 * kTileRows + 1][kPanelChannels];
constexpr int kOpenSums = kTileRows * kPanelChannels;

// A PanelGroup holds panels of one format and length, each to multiply with the same packed tile.
struct PanelGroup {
  const uint8_t* panels[kStreams];
  int count, blocks;  // The last unit may go on past these blocks, with zeros.
  const uint16_t* grid;
};

constexpr int64_t block_bytes(const Buffer& buffer) {
  return buffer.encoding >= Encoding::kPackedInt8 ? kPackedInt8Bytes : kBlockValues * sizeof(float);
}

// Returns how many blocks a row has room for.
constexpr int64_t blocks_in(const Buffer& buffer) {
  const int64_t blocks = divide_up(buffer.width, kBlockValues);
  return buffer.encoding == Encoding::kPackedUnits ? round_up(blocks, kUnitBlocks) : blocks;
}

// A Tile holds packed rows of activations, which may lie anywhere.
struct Tile {
  const void* rows[kTileRows];
  int count;
};

struct Weight;

// A Format says how a matrix is stored, and holds the kernels that read it.
struct Format {
  const char* name;
  int64_t encoding;  // of the packed activations that it is multiplied with
  int64_t zero_point;
  int64_t unit_blocks;  // that share a header
  int64_t unit_bytes;   // for all channels of a panel
  int64_t grid_size;    // in entries, if it has a grid
  int runs;             // of panels that a product of few rows reads side by side, up to kStreams
  // Adds panel i times the tile to sums[i][row][channel].
  void (*multiply)(const PanelGroup&, const Tile&, PanelSums* sums);
  // Decodes one channel into whole blocks of floats.
  void (*decode)(const Weight&, int channel, float* values);
};

// A Weight is a matrix in panels or, with no format, a plain float32 vector of `columns` values.
// Experts lie one after another, each matrix padded to whole panels.
struct Weight {
  const uint8_t* data;
  const Format* format;
  int64_t channels, columns;
  const uint16_t* grid;  // that its format's indices point into

  int blocks() const { return int(divide_up(columns, kBlockValues)); }
  int64_t panel_bytes() const {
    return divide_up(blocks(), format->unit_blocks) * format->unit_bytes;
  }
  const uint8_t* panel_of(int64_t channel) const {
    return data + channel / kPanelChannels * panel_bytes();
  }
  const float* vector() const { return reinterpret_cast<const float*>(data); }
};

// Cuts a product's channels into equal runs that are read side by side, a panel at a time.
struct PanelRuns {
  int begin, channels;  // of the first run

  PanelRuns(int64_t first, int64_t end, bool is_gated, int rows, int most) : begin(int(first)) {
    // More rows take longer over each weight, and then further streams only crowd the cache.
    const int streams = greater(rows > most / 2 ? lesser(2, most) : most, is_gated ? 2 : 1);
    const int64_t panels = divide_up(end - begin, kPanelChannels);
    channels = int(divide_up(panels, is_gated ? streams / 2 : streams)) * kPanelChannels;
  }
  int first_end() const { return begin + channels; }
};

// A KvCache is one layer's cache, laid out as [head][slab]. kv_slabs.h says what a slab holds. A
// sequence mostly gets consecutive pages, and then one head's keys and values are one run.
struct KvCache : Cache {
  uint8_t* data;  // at its own offset
  int64_t slabs;  // of each head

  int64_t padded_dim() const { return round_up(head_dim, 16); }
  int64_t value_dim() const { return latent_dim ? latent_dim : head_dim; }
  // Returns the size of a slab's keys, which is that of any values too.
  int64_t part_bytes() const {
    const int64_t scale_bytes = divide_up(head_dim, kBlockValues) * sizeof(float);
    return kSlabPositions * (is_int8 ? padded_dim() + scale_bytes : 2 * padded_dim());
  }
  int64_t slab_bytes() const { return latent_dim ? part_bytes() : 2 * part_bytes(); }
  uint8_t* slab(int64_t index, int64_t head) const {
    return data + (head * slabs + index) * slab_bytes();
  }
  // A pooled cache has one head, and a slab of it is the keys of a few blocks, one after another.
  int64_t pooled_slab_floats() const { return kSlabPositions / pooling * padded_dim(); }
  float* pooled_key(const int64_t* table, int block) const {
    const int position = block * int(pooling);
    return reinterpret_cast<float*>(data) +
           table[position / kSlabPositions] * pooled_slab_floats() +
           position % kSlabPositions / int(pooling) * padded_dim();
  }
};

// Holds what the tasks that share the chunks of a query leave for each other.
struct SharedAttention {
  float* partials;    // [row][head][chunk][kPartialHeader + padded_dim]
  int32_t* arrivals;  // [row][head]: how many of those tasks have ended
};

// Holds a LoRA adapter's two matrices for one weight, in float32 or float16, or none at rank 0.
struct LoraFactors {
  const uint8_t* a;  // [rank][inputs, in whole blocks]
  const uint8_t* b;  // [panel][rank][channel]
  int64_t a_bytes, b_bytes, rank;
  bool is_half;
  float scale;
};

struct Row {
  int32_t token, position;
  int32_t first_seen, span_end;  // Attention sees no position outside these.
  const int64_t* const* slabs;   // of its sequence: [cache group][position / kSlabPositions]
  bool uses_long_rope;
  const LoraFactors* adapter;  // by weight, or null
};

// A Snapshot asks for a copy of the state after the tokens before `position`.
struct Snapshot {
  int64_t position, slot;
};

// Says how a span takes its sequence's recurrent state further. backends/step.py has the rules.
struct StateUse {
  int64_t source, target;  // slots
  int64_t source_position, target_position;
};

struct StateSpan : StateUse {
  int64_t first_row, start, end;  // The last two are positions.
  const Snapshot *snapshots, *snapshots_end;
};

// Holds the slots of recurrent state. One slot has the states of all layers.
struct States {
  float* data = nullptr;
  int64_t slots = 0, slot_floats = 0;
};

// Holds the tables that a step's spans make. runtime/steps.h writes them.
struct StepTables {
  const Row* rows;
  const int32_t* selected;  // indices into `rows`
  int num_rows, num_selected;
  const StateSpan *spans, *spans_end;
  int64_t chunks;  // of attention, up to the last position that any row sees
};

// A Frame holds all that a task can see.
struct Frame : StepTables {
  const Buffer* buffers;
  const Weight* weights;
  const KvCache* caches;
  uint8_t* scratch;
  int32_t* argmax_ids;  // one for each selected row
  bool pages_experts;   // They may be on disk, since they do not all fit in memory.
  States states;
  SharedAttention shared_attention;
  uint8_t* staging = nullptr;  // A CPU's worker has room here for a chunk of any cache.

  float* row_of(int64_t buffer, int64_t row) const {
    return reinterpret_cast<float*>(scratch + buffers[buffer].offset +
                                    row * buffers[buffer].stride);
  }
  // Returns the token that a buffer's row belongs to.
  const Row& place_of(int64_t buffer, int row) const {
    return rows[buffers[buffer].selected ? selected[row] : row];
  }
  // Returns the factors that the adapter of a buffer's row has for a weight, if any.
  const LoraFactors* factors_of(int64_t buffer, int row, int64_t weight) const {
    const LoraFactors* adapter = place_of(buffer, row).adapter;
    return adapter && adapter[weight].rank ? adapter + weight : nullptr;
  }
  int rows_in(int64_t buffer) const { return buffers[buffer].selected ? num_selected : num_rows; }
};

struct Plan;

// Fetches and checks an instruction's operands. Each call throws std::invalid_argument on a fault.
struct Operands {
  const Plan& plan;

  void that(bool condition, const char* fault) const;
  const Buffer& buffer(int64_t index) const;
  const Buffer& plain(int64_t index) const;  // It is not packed.
  // Returns a buffer with a row for every token of the step, so that positions and pages apply.
  const Buffer& per_token(int64_t index) const;
  const Weight& matrix(int64_t index) const;
  const Weight& vector(int64_t index) const;
  const KvCache& cache(int64_t index, bool is_pooled = false) const;
  void same_shape(const Buffer& a, const Buffer& b) const;
  void has_width(const Buffer& buffer, int64_t width) const;
  void activation(int64_t activation) const;
  void angles(const Instruction& op, int64_t head_dim) const;
  void state(int64_t offset, int64_t floats) const;
};

// Holds one opcode's functions. ops/op.h describes them.
struct OpKernel {
  void (*validate)(const Operands&, const Instruction&);
  void (*run)(const Frame&, const Instruction&, const Task&, int row_end);
};

// A Cut keeps the tokens that rank up to and including its own. Tokens rank by falling logit, then
// by rising id.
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

// Holds one instruction set's kernels.
struct Kernels {
  const Format* (*find_format)(const char* name);  // It returns null for an unknown name.
  const OpKernel* ops;                             // by opcode
  // Returns the first token with the largest logit, or -1 if that is infinite or there is a NaN.
  int (*argmax)(Logits);
  // Returns the sum of exp((logit - peak) * sharpness) over the tokens that the cut keeps.
  double (*mass)(Logits, Cut, float peak, float sharpness);
  int (*count)(Logits, Cut);
  // Returns the first token from `from` on whose logit exceeds `floor`, or else the size.
  int (*next_above)(Logits, int from, float floor);
  // Returns argmax(logit * sharpness + noise) over the tokens that the cut keeps, `top` among them.
  int (*noisy_argmax)(Logits, Cut, int top, float sharpness, NoiseKey);
  // Returns the scale with which codes in [least, most] fit `size` values best.
  float (*best_scale)(const float* values, int size, int least, int most);
  // Reads memory as `streams` interleaved runs, and returns a checksum so that the reads happen.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams, bool prefetch);
  // Multiplies and adds as for weights of so many bits, and returns how often it did.
  int64_t (*multiply_adds)(int bits, int64_t rounds);
};

}  // namespace forerun
