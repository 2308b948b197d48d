// Defines the table of kernels. It is compiled once for each instruction set, into its namespace.
#include "all_ops.h"
#include "kernels/float_product.h"
#include "kernels/integer_product.h"
#include "kernels/logits.h"
#include "kernels/probes.h"
#include "kernels/scale_search.h"

namespace forerun::FORERUN_ISA {
namespace {

#define FORERUN_FORMAT(name, ...) IntegerProduct<__VA_ARGS__>::format(name),
constexpr Format kFormats[] = {FloatProduct<Float32Weights>::format("float32"),
                               FloatProduct<Float16Weights>::format("float16"),
                               FloatProduct<Bfloat16Weights>::format("bfloat16"),
                               FORERUN_BLOCK_FORMATS(FORERUN_FORMAT)};

#define FORERUN_OP(Name) {ops::Name::validate, ops::Name::run},
constexpr OpKernel kOps[] = {FORERUN_OPS(FORERUN_OP)};

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {kFormats,     int(sizeof kFormats / sizeof *kFormats),
                          kOps,         argmax,
                          mass,         count,
                          next_above,   noisy_argmax,
                          best_scale,   read_memory,
                          multiply_adds};

}  // namespace forerun::FORERUN_ISA
