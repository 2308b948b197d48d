// Multiplies a tile of rows with some channels of a matrix, and does all that is fused after that.
#pragma once

#include "kernels/lora.h"
#include "kernels/packing.h"

namespace forerun::FORERUN_ISA {

// A Product collects the rows for one matrix, which may be an expert's, and multiplies them.
class Product {
 public:
  // It computes the channels [begin, end). The matrix starts at channel `origin` of the weight.
  Product(const Frame& frame, const Instruction& op, int64_t origin, int begin, int end)
      : op_(op),
        output_(frame.buffers[op.output]),
        weight_(frame.weights[op.weight]),
        gate_(op.gate == kAbsent ? nullptr : &frame.weights[op.gate]),
        origin_(origin),
        begin_(begin),
        end_(end) {
    tile_.count = 0;
  }

  void set_bias(const float* values, int size) {
    bias_ = values;
    bias_size_ = size;
  }

  void add_row(const void* input, void* output, const float* residual, Expansion of_weight = {},
               Expansion of_gate = {}) {
    expansions_[0][tile_.count] = of_weight;
    expansions_[1][tile_.count] = of_gate;
    tile_.rows[tile_.count] = input;
    outputs_[tile_.count] = output;
    residuals_[tile_.count] = residual;
    if (++tile_.count == kTileRows) flush();
  }

  // Computes the rows that have been added since the last call.
  void flush() {
    if (tile_.count == 0 || begin_ == end_) return void(tile_.count = 0);
    const PanelRuns runs(begin_, end_, gate_ != nullptr, tile_.count, weight_.format->runs);
    alignas(kCacheLine) PanelSums sums[kRuns];
    for (int channel = begin_; channel < runs.first_end(); channel += kPanelChannels) {
      PanelGroup group = {{}, 0, weight_.blocks(), weight_.grid};
      for (int each = channel; each < end_; each += runs.channels) {
        group.panels[group.count++] = weight_.panel_of(origin_ + each);
        if (gate_) group.panels[group.count++] = gate_->panel_of(origin_ + each);
        if (tile_.count <= kDotRows) prefetch_ends(each);
      }
      for (int i = 0; i < group.count; ++i) {
        for (int row = 0; row < tile_.count; ++row) {
          for (int c = 0; c < kPanelChannels; c += kLanes) {
            store(sums[i][row] + c, F32{});
            // Each product leaves these at zero for the next.
            if (channel == begin_) store(sums[i][row] + c + kOpenSums, F32{});
          }
        }
      }
      weight_.format->multiply(group, tile_, sums);
      for (int each = channel; each < end_ && tile_.count > kDotRows; each += runs.channels) {
        prefetch_ends(each);
      }
      for (int i = 0, each = channel; i < group.count; i += gate_ ? 2 : 1, each += runs.channels) {
        finish_panel(each, sums[i], gate_ ? &sums[i + 1] : nullptr);
      }
    }
    tile_.count = 0;
  }

 private:
  // Prefetches what finish_panel() reads and writes.
  void prefetch_ends(int channel) const {
    const int64_t bytes = block_bytes(output_), offset = channel / kBlockValues * bytes;
    for (const auto& expansions : expansions_) expansions[0].prefetch(channel);
    for (int row = 0; row < tile_.count; ++row) {
      prefetch_bytes<true>(static_cast<const uint8_t*>(outputs_[row]) + offset, bytes);
      if (residuals_[row])
        prefetch_bytes(residuals_[row] + channel, kPanelChannels * sizeof(float));
    }
  }

  // A panel of results is a block of the next product's inputs, so it can be packed at once.
  static_assert(kPanelChannels == kBlockValues);
  void finish_panel(int channel, PanelSums& sums, PanelSums* gates) const {
    const float factor = float(op_.scalar);
    for (int row = 0; row < tile_.count; ++row) {
      expansions_[0][row].add_to(sums[row], channel);
      if (gates) expansions_[1][row].add_to((*gates)[row], channel);
      FORERUN_UNROLL
      for (int i = 0; i < kPanelChannels; i += kLanes) {
        F32 value = load(sums[row] + i);
        if (bias_) value += load_within(bias_, channel + i, bias_size_, 0);
        if (gates) {
          value *= activate(op_.activation, load((*gates)[row] + i));
        } else if (op_.activation != kAbsent) {
          value = activate(op_.activation, value);
        }
        value *= factor;
        if (residuals_[row]) value += load(residuals_[row] + channel + i);
        store(sums[row] + i, value);
      }
    }
    // In a loop of its own, one row's long chain of steps overlaps with the next's.
    for (int row = 0; row < tile_.count; ++row) {
      pack_blocks<1>(reinterpret_cast<const F32*>(sums[row]), output_, outputs_[row],
                     channel / kBlockValues);
    }
  }

  const Instruction& op_;
  const Buffer& output_;
  const Weight& weight_;
  const Weight* gate_;
  int64_t origin_;
  int begin_, end_;
  const float* bias_ = nullptr;
  int bias_size_ = 0;
  Tile tile_;
  void* outputs_[kTileRows];
  const float* residuals_[kTileRows];
  Expansion expansions_[2][kTileRows];  // of the weight, and of the gate
};

// Checks what LINEAR and EXPERTS have in common.
inline void validate_product(const Operands& is, const Instruction& op) {
  const Weight& weight = is.matrix(op.weight);
  const Buffer& input = is.buffer(op.input);
  is.that(
      input.encoding == weight.format->encoding && input.zero_point == weight.format->zero_point,
      "a product's input is not packed for its weight");
  is.that(input.selected == is.buffer(op.output).selected, "operands differ in shape");
  is.that(is.buffer(op.output).encoding != Encoding::kPackedUnits, "a product cannot pack units");
  is.that(op.norm_weight == kAbsent, "a product cannot norm its input");
  if (op.gate != kAbsent || op.activation != kAbsent) is.activation(op.activation);
  if (op.gate == kAbsent) return;
  const Weight& gate = is.matrix(op.gate);
  is.that(gate.format == weight.format && gate.channels == weight.channels &&
              gate.columns == weight.columns,
          "a gate and its weight differ in format or shape");
}

}  // namespace forerun::FORERUN_ISA
