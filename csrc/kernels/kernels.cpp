// Compiled once for each instruction set, into that set's namespace.
#include "kernels/attention.h"
#include "kernels/float_product.h"
#include "kernels/integer_product.h"
#include "kernels/linear.h"
#include "kernels/logits.h"
#include "kernels/probes.h"
#include "kernels/rowwise.h"
#include "kernels/scale_search.h"

namespace forerun::FORERUN_ISA {
namespace {

#define FORERUN_FORMAT(name, ...) IntegerProduct<__VA_ARGS__>::format(name),
constexpr Format kFormats[] = {FloatProduct<Float32Weights>::format("float32"),
                               FloatProduct<Float16Weights>::format("float16"),
                               FloatProduct<Bfloat16Weights>::format("bfloat16"),
                               FORERUN_BLOCK_FORMATS(FORERUN_FORMAT)};

void argmax_row(const Frame& frame, const Instruction& op, int row) {
  frame.picks[row] = argmax({frame.row_of(op.input, row), int(frame.buffers[op.input].width)});
}

void run_task(const Frame& frame, const Instruction& op, const Task& task) {
  const int rows = frame.rows_in(op.output == kAbsent ? op.input : op.output);
  const int begin = int(task.row_begin), end = lesser(int(task.row_end), rows);
  const auto each_row = [&](auto kernel) {
    for (int row = begin; row < end; ++row) kernel(frame, op, row);
  };
  switch (op.opcode) {
    case Opcode::kEmbed:
      return each_row(embed_row);
    case Opcode::kAngles:
      return each_row(angles_row);
    case Opcode::kNorm:
      return each_row(norm_row);
    case Opcode::kStage:
      return each_row(stage_row);
    case Opcode::kLinear:
      return run_linear(frame, op, task, end);
    case Opcode::kRope:
      return each_row(rope_row);
    case Opcode::kStoreKv:
      for (int head = int(task.column_begin); head < task.column_end; ++head) {
        for (int row = begin; row < end; ++row) store_kv(frame, op, row, head);
      }
      return;
    case Opcode::kAttend:
      for (int head = int(task.column_begin); head < task.column_end; ++head) {
        attend(frame, op, begin, end, head);
      }
      return;
    case Opcode::kActivate:
    case Opcode::kAdd:
    case Opcode::kMultiply:
    case Opcode::kScale:
      return each_row(elementwise_row);
    case Opcode::kPad:
      return each_row(pad_row);
    case Opcode::kSelect:
      return each_row(select_row);
    case Opcode::kArgmax:
      return each_row(argmax_row);
  }
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {kFormats,     int(sizeof kFormats / sizeof *kFormats),
                          run_task,     argmax,
                          mass,         count,
                          next_above,   noisy_argmax,
                          best_scale,   read_memory,
                          multiply_adds};

}  // namespace forerun::FORERUN_ISA
