// Detects which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace forerun {

// Returns the names of the supported instruction sets, fastest first. "scalar" is always there.
std::vector<std::string> supported_isas();

// Returns an instruction set's kernels. Throws std::invalid_argument if it is not supported.
const Kernels& kernels_for(const std::string& isa);

}  // namespace forerun
