// Finds a weight format's kernels. They take long to compile, so several units share them.
#pragma once

#include <initializer_list>

#include "kernels/api.h"

namespace forerun::FORERUN_ISA {

constexpr int kFormatUnits = 3;  // CMakeLists.txt compiles formats.cpp so often.

// Returns the format of this name if the unit holds it, or else null.
template <int Unit>
const Format* format_in_unit(const char* name);
template <>
const Format* format_in_unit<0>(const char* name);
template <>
const Format* format_in_unit<1>(const char* name);
template <>
const Format* format_in_unit<2>(const char* name);

inline const Format* find_format(const char* name) {
  for (const auto find : {format_in_unit<0>, format_in_unit<1>, format_in_unit<2>}) {
    if (const Format* format = find(name)) return format;
  }
  return nullptr;
}

}  // namespace forerun::FORERUN_ISA
