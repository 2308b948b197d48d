// Defines the table of kernels. It is compiled once for each instruction set, into its namespace.
#include "all_ops.h"
#include "kernels/formats.h"
#include "kernels/logits.h"
#include "kernels/probes.h"
#include "kernels/scale_search.h"

namespace forerun::FORERUN_ISA {
namespace {

#define FORERUN_OP(Name) {ops::Name::validate, ops::Name::run},
constexpr OpKernel kOps[] = {FORERUN_OPS(FORERUN_OP)};

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {find_format, kOps,         argmax,     mass,        count,
                          next_above,  noisy_argmax, best_scale, read_memory, multiply_adds};

}  // namespace forerun::FORERUN_ISA
