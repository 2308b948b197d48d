#include "runtime/isa.h"

#include <stdexcept>

#include "isas.h"  // CMakeLists.txt writes it.
#include "runtime/cpu_features.h"

namespace forerun {

#define FORERUN_DECLARE(name, condition) \
  namespace name {                       \
  extern const Kernels kKernels;         \
  }
FORERUN_ISAS(FORERUN_DECLARE)

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// Returns the instruction sets that this CPU runs. It asks once: under a hypervisor, CPUID is slow.
const std::vector<Isa>& detect() {
  static const std::vector<Isa> kFound = [] {
    std::vector<Isa> found;
#define FORERUN_DETECT(name, condition) \
  if (condition) found.insert(found.begin(), {#name, &name::kKernels});
    FORERUN_ISAS(FORERUN_DETECT)
    return found;
  }();
  return kFound;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect()) names.push_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : detect()) {
    if (name == isa.name) return *isa.kernels;
  }
  throw std::invalid_argument("this CPU has no '" + name + "' kernels");
}

}  // namespace forerun
