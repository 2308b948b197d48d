// EXPERTS multiplies each row with the matrices of the experts that it has chosen. All rows that
// chose an expert are multiplied together, so that a step reads its weights once.
//
// A row's results lie side by side, each padded to whole panels. Its input is either one for all of
// its experts, or laid out likewise.
#pragma once

#include "kernels/product.h"
#include "ops/op.h"
#include "runtime/system.h"

namespace forerun::FORERUN_ISA::ops {

struct Experts {
  struct Shape {
    int64_t choices;   // of each row
    int64_t channels;  // of one expert, padded
    int64_t experts;
  };

  static Shape shape_of(const Buffer& routes, const Buffer& output, const Weight& weight) {
    const int64_t choices = routes.width / 2, channels = output.width / choices;
    return {choices, channels, weight.channels / channels};
  }

  static void validate(const Operands& is, const Instruction& op) {
    validate_product(is, op);
    const Buffer &routes = is.plain(op.routes), &output = is.buffer(op.output);
    const Weight& weight = is.matrix(op.weight);
    is.that(routes.width % 2 == 0 && output.width % (routes.width / 2 * kPanelChannels) == 0 &&
                routes.selected == output.selected,
            "the experts' results do not fit their routes");
    const Shape shape = shape_of(routes, output, weight);
    is.that(weight.channels % shape.channels == 0 && shape.experts <= kMaxExperts &&
                op.first >= 0 && op.first <= kMaxExperts,
            "a weight is not whole experts");
    if (is.buffer(op.input).width != weight.columns) {
      is.has_width(is.buffer(op.input), shape.choices * weight.blocks() * kBlockValues);
      is.that(weight.blocks() % weight.format->unit_blocks == 0, "an expert is not whole units");
    }
    is.that(op.bias == kAbsent || is.vector(op.bias).columns % shape.experts == 0,
            "a bias is not whole experts");
    is.that(op.second == kAbsent, "EXPERTS adds no residual");
  }

  static void run(const Frame& frame, const Instruction& op, const Task& task, int row_end) {
    const Weight& weight = frame.weights[op.weight];
    const Shape shape = shape_of(frame.buffers[op.routes], frame.buffers[op.output], weight);
    // Calls body(row, choice, the expert's index in the weight) for each choice of each row.
    const auto each_choice = [&](auto body) {
      for (int row = int(task.row_begin); row < row_end; ++row) {
        const float* ids = frame.row_of(op.routes, row);
        for (int choice = 0; choice < shape.choices; ++choice) {
          body(row, choice, ids[choice] - float(op.first));
        }
      }
    };

    const int64_t output_bytes =
        shape.channels / kBlockValues * block_bytes(frame.buffers[op.output]);
    const auto output_of = [&](int row, int choice) {
      return reinterpret_cast<uint8_t*>(frame.row_of(op.output, row)) + choice * output_bytes;
    };

    const bool is_first = task.column_begin == 0;
    bool is_chosen[kMaxExperts];
    std::memset(is_chosen, 0, shape.experts);
    each_choice([&](int row, int choice, float expert) {
      if (expert >= 0 && expert < float(shape.experts)) {
        is_chosen[int(expert)] = true;
      } else if (is_first) {  // Another rank holds that expert.
        std::memset(output_of(row, choice), 0, output_bytes);
      }
    });
    if (is_first && frame.pages_experts) read_ahead(frame, op, shape, is_chosen);

    const Buffer& input = frame.buffers[op.input];
    const int64_t input_floats =
        input.width == weight.columns ? 0 : weight.blocks() * block_bytes(input) / sizeof(float);
    for (int64_t expert = 0, first = 0; expert < shape.experts && first < task.column_end;
         ++expert) {
      if (!is_chosen[expert]) continue;
      const int64_t begin = greater<int64_t>(task.column_begin - first, 0);
      const int64_t end = lesser(task.column_end - first, shape.channels);
      first += shape.channels;
      if (begin >= end) continue;
      Product product(frame, op, expert * shape.channels, int(begin), int(end));
      if (op.bias != kAbsent) {
        const int64_t size = frame.weights[op.bias].columns / shape.experts;
        product.set_bias(frame.weights[op.bias].vector() + expert * size, int(size));
      }
      each_choice([&](int row, int choice, float chosen) {
        if (chosen != float(expert)) return;
        product.add_row(frame.row_of(op.input, row) + choice * input_floats, output_of(row, choice),
                        nullptr);
      });
      product.flush();
    }
  }

  // Has the system read all chosen experts from disk at once, and not a page at each fault.
  static void read_ahead(const Frame& frame, const Instruction& op, const Shape& shape,
                         const bool* is_chosen) {
    for (int64_t expert = 0; expert < shape.experts; ++expert) {
      for (int64_t matrix : {op.weight, op.gate}) {
        if (!is_chosen[expert] || matrix == kAbsent) continue;
        const Weight& weight = frame.weights[matrix];
        will_need(weight.panel_of(expert * shape.channels),
                  weight.panel_of((expert + 1) * shape.channels));
      }
    }
  }
};

}  // namespace forerun::FORERUN_ISA::ops
