// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace forerun {

// Fastest first; "scalar" is always there.
std::vector<std::string> supported_isas();

// Throws std::invalid_argument for a name that is not supported.
const Kernels& kernels_for(const std::string& isa);

}  // namespace forerun
