// Holds one unit's share of the weight formats. It is compiled once for each instruction set and
// each FORERUN_UNIT below kFormatUnits.
#include "kernels/formats.h"

#include <cstring>

#include "kernels/float_product.h"
#include "kernels/integer_product.h"

namespace forerun::FORERUN_ISA {
namespace {

// Returns the format with this number if it falls to this unit, or else one without a name.
template <int Number, class Product>
Format if_own(const char* name) {
  if constexpr (Number % kFormatUnits == FORERUN_UNIT) return Product::format(name);
  return {};
}

#define FORERUN_FORMAT(name, ...) if_own<__COUNTER__, IntegerProduct<__VA_ARGS__>>(name),

}  // namespace

template <>
const Format* format_in_unit<FORERUN_UNIT>(const char* name) {
  // It is filled at the first call, which comes only on a CPU that has this unit's instructions.
  static const Format kFormats[] = {if_own<__COUNTER__, FloatProduct<Float32Weights>>("float32"),
                                    if_own<__COUNTER__, FloatProduct<Float16Weights>>("float16"),
                                    if_own<__COUNTER__, FloatProduct<Bfloat16Weights>>("bfloat16"),
                                    FORERUN_BLOCK_FORMATS(FORERUN_FORMAT)};
  for (const Format& format : kFormats) {
    if (format.name && !std::strcmp(format.name, name)) return &format;
  }
  return nullptr;
}

}  // namespace forerun::FORERUN_ISA
