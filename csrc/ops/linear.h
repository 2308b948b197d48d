// LINEAR multiplies panels of weights with packed tiles, and does all that is fused after that.
#pragma once

#include "ops/op.h"

namespace forerun::FORERUN_ISA::ops {

struct Linear {
  static void validate(const Operands& is, const Instruction& op) {
    validate_product(is, op, is.matrix(op.weight));
    is.that(op.norm_weight == kAbsent, "a product cannot norm its input");
    if (op.gate != kAbsent) {
      validate_product(is, op, is.matrix(op.gate));
      is.activation(op.activation);
      is.that(is.matrix(op.gate).format == is.matrix(op.weight).format,
              "a gate and its weight differ in format");
    }
    if (op.bias != kAbsent) is.has_width(is.plain(op.output), is.vector(op.bias).columns);
    if (op.second != kAbsent) is.same_shape(is.plain(op.second), is.plain(op.output));
  }

  static void validate_product(const Operands& is, const Instruction& op, const Weight& matrix) {
    const Buffer& input = is.buffer(op.input);
    is.that(
        input.encoding == matrix.format->encoding && input.zero_point == matrix.format->zero_point,
        "a product's input is not packed for its weight");
    is.that(input.selected == is.plain(op.output).selected, "operands differ in shape");
    is.has_width(input, matrix.columns);
    is.has_width(is.plain(op.output), matrix.channels);
  }

  static void finish_panel(const Frame& frame, const Instruction& op, int channel, int first_row,
                           int rows, const PanelSums& sums, const PanelSums* gates) {
    for (int row = 0; row < rows; ++row) {
      float* output = frame.row_of(op.output, first_row + row) + channel;
      for (int i = 0; i < kPanelChannels; i += kLanes) {
        F32 value = load(sums[row] + i);
        if (op.bias != kAbsent) {
          const Weight& bias = frame.weights[op.bias];
          value += load_within(bias.vector(), channel + i, int(bias.columns), 0);
        }
        if (gates) value *= activate(op.activation, load((*gates)[row] + i));
        value *= float(op.scalar);
        if (op.second != kAbsent)
          value += load(frame.row_of(op.second, first_row + row) + channel + i);
        store(output + i, value);
      }
    }
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    if (task.row_begin >= row_end || task.column_begin == task.column_end) return;
    const Weight& weight = frame.weights[op.weight];
    const Weight* gate = op.gate == kAbsent ? nullptr : &frame.weights[op.gate];
    const PanelRuns runs(task, gate != nullptr, row_end, weight.format->runs);
    alignas(kCacheLine) PanelSums sums[kRuns];
    for (int channel = int(task.column_begin); channel < runs.first_end();
         channel += kPanelChannels) {
      PanelGroup group = {{}, 0, weight.blocks()};
      for (int each = channel; each < task.column_end; each += runs.channels) {
        group.panels[group.count++] = weight.panel_of(each);
        if (gate) group.panels[group.count++] = gate->panel_of(each);
      }
      for (int first = int(task.row_begin); first < row_end; first += kTileRows) {
        const int rows = lesser(kTileRows, row_end - first);
        for (int i = 0; i < group.count; ++i) {
          for (int row = 0; row < rows; ++row) {
            for (int c = 0; c < kPanelChannels; c += kLanes) store(sums[i][row] + c, F32{});
          }
        }
        weight.format->multiply(group, frame.row_of(op.input, first), rows, sums);
        for (int i = 0, each = channel; i < group.count; i += gate ? 2 : 1, each += runs.channels) {
          finish_panel(frame, op, each, first, rows, sums[i], gate ? &sums[i + 1] : nullptr);
        }
      }
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
