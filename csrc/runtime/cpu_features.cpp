#include "runtime/cpu_features.h"

namespace forerun {

#if defined(__x86_64__)
// Its family is 0x1a, which CPUID gives as 0xf in one field plus 0xb in another.
const bool kIsZen5 = (Cpuid(1, 0).eax & 0x0ff00f00) == 0x00b00f00;
#else
const bool kIsZen5 = false;
#endif

}  // namespace forerun
