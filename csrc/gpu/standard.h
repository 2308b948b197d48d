// Stands in for the few headers of the standard library that the kernels include. NVRTC has none.
#ifndef FORERUN_STANDARD
#define FORERUN_STANDARD

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

#endif
