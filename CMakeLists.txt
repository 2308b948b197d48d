cmake_minimum_required(VERSION 3.18)
project(forerun LANGUAGES NONE)

if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX})
  include(packaging/zig_on_windows.cmake)
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Forerun needs a C++17 compiler: run `sudo apt install g++` "
                      "(Fedora: `sudo dnf install gcc-c++`; macOS: `xcode-select --install`). "
                      "A wheel needs none.")
endif()
enable_language(CXX)
if(MSVC)
  message(FATAL_ERROR "Forerun's kernels need GCC's dialect of C++, which MSVC and clang-cl lack. "
                      "Unset CXX, and the build uses the Clang that pip fetches with `ziglang`.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The plan's records are defined in Python; C++ gets them from generated headers.
set(LAYOUT_SOURCE ${CMAKE_SOURCE_DIR}/src/forerun/layout.py)
set(LAYOUT_WRITER ${CMAKE_SOURCE_DIR}/src/forerun/layout_header.py)
set(LAYOUT_HEADERS ${CMAKE_BINARY_DIR}/generated/layout.h ${CMAKE_BINARY_DIR}/generated/all_ops.h)
add_custom_command(
  OUTPUT ${LAYOUT_HEADERS}
  COMMAND Python::Interpreter -P ${LAYOUT_WRITER} ${LAYOUT_SOURCE} ${CMAKE_BINARY_DIR}/generated
  DEPENDS ${LAYOUT_SOURCE} ${LAYOUT_WRITER})
add_custom_target(layout DEPENDS ${LAYOUT_HEADERS})

function(use_common_settings target)
  add_dependencies(${target} layout)
  target_include_directories(${target} PRIVATE csrc ${CMAKE_BINARY_DIR}/generated)
  # Contraction would fuse a * b + c on some CPUs only, and so change bits between them.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing
                                           -Wall -Wextra)
  # GCC 12 can take the addresses that its loop optimiser makes for null pointers, conclude that a
  # kernel writes nothing, and drop the call. These are the passes that draw such conclusions.
  target_compile_options(${target} PRIVATE
                         "$<$<CXX_COMPILER_ID:GNU>:-fno-ipa-modref;-fno-ipa-pure-const>")
endfunction()

nanobind_add_module(
  _core NOMINSIZE STABLE_ABI # From Python 3.12 on, one build serves every later version.
  csrc/bindings.cpp
  csrc/runtime/cpu_features.cpp
  csrc/runtime/isa.cpp
  csrc/runtime/numa.cpp
  csrc/runtime/pool.cpp
  csrc/runtime/probes.cpp
  csrc/runtime/program.cpp
  csrc/runtime/steps.cpp
  csrc/runtime/system.cpp
  csrc/runtime/validate.cpp
  csrc/sampling/sampler.cpp
  csrc/speculation/suffix_index.cpp
  csrc/split/relay.cpp)
use_common_settings(_core)
if(TARGET nanobind-static-abi3) # It counts on this header, which Python's limited API leaves out.
  target_compile_options(nanobind-static-abi3 PUBLIC "SHELL:-include stdio.h")
endif()
target_link_libraries(_core PRIVATE Threads::Threads)

# A wheel has the kernels of every CPU of its kind. A build for one machine is quicker with fewer.
set(FORERUN_BUILD_ISAS all CACHE STRING "all, or names such as avx2, or native for this CPU's best")
string(REPLACE "," ";" WANTED_ISAS "${FORERUN_BUILD_ISAS}")
include(CheckCXXCompilerFlag)
include(CheckCXXSourceRuns)

# Declares the kernels of csrc/simd/<name>.h, which run where `condition` holds (cpu_features.h).
# Keep the list in order of rising demands: the last that can run is chosen, and of an inline
# function that several objects hold, the linker takes the first copy.
function(declare_instruction_set name condition)
  string(JOIN " " flags ${ARGN})
  check_cxx_compiler_flag("${flags}" COMPILES_${name})
  if(NOT COMPILES_${name})
    message(WARNING "This compiler is too old for the ${name} kernels, which are left out.")
    return()
  endif()
  set(ISAS ${ISAS} ${name} PARENT_SCOPE)
  set(CONDITION_${name} "${condition}" PARENT_SCOPE)
  set(FLAGS_${name} ${ARGN} PARENT_SCOPE)
  if("native" IN_LIST WANTED_ISAS)
    unset(RUNS_${name} CACHE) # The folder may have moved to another machine.
    check_cxx_source_runs("#include \"${CMAKE_SOURCE_DIR}/csrc/runtime/cpu_features.h\"
      int main() { using namespace forerun; return !(${condition}); }" RUNS_${name})
    if(RUNS_${name})
      set(NATIVE_ISA ${name} PARENT_SCOPE)
    endif()
  endif()
endfunction()

function(add_kernel_unit target isa source)
  add_library(${target} OBJECT ${source})
  use_common_settings(${target})
  target_compile_options(${target} PRIVATE ${FLAGS_${isa}})
  target_compile_definitions(${target} PRIVATE FORERUN_ISA=${isa}
                                               FORERUN_SIMD_HEADER="simd/${isa}.h" ${ARGN})
  target_link_libraries(_core PRIVATE ${target})
endfunction()

set(PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(PROCESSOR "${CMAKE_OSX_ARCHITECTURES}")
endif()
declare_instruction_set(scalar "true" -O3)
if(PROCESSOR MATCHES "^(x86_64|AMD64)$")
  # Every CPU with AVX2 takes PREFETCHW.
  declare_instruction_set(avx2 "has_avx2()" -mavx2 -mfma -mf16c -mprfchw)
  declare_instruction_set(avxvnni "has_avx_vnni()" -mavx2 -mfma -mf16c -mprfchw -mavxvnni)
  set(AVX512_FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
  declare_instruction_set(avx512bw "has_avx512()" ${AVX512_FLAGS})
  declare_instruction_set(avx512 "has_avx512_vnni()" ${AVX512_FLAGS} -mavx512vnni)
elseif(PROCESSOR MATCHES "^(aarch64|arm64)$")
  declare_instruction_set(neon "has_dot_product()" -march=armv8.2-a+dotprod)
  if(NOT APPLE) # Apple's chips have not been shown to gain from it.
    declare_instruction_set(i8mm "has_dot_product() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM)"
                            -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()
foreach(isa IN LISTS ISAS)
  if("all" IN_LIST WANTED_ISAS OR isa IN_LIST WANTED_ISAS OR isa STREQUAL "${NATIVE_ISA}")
    add_kernel_unit(kernels_${isa} ${isa} csrc/kernels/kernels.cpp)
    foreach(unit 0 1 2) # as many as kFormatUnits
      add_kernel_unit(formats_${isa}_${unit} ${isa} csrc/kernels/formats.cpp FORERUN_UNIT=${unit})
    endforeach()
    string(APPEND ISA_ROWS " ROW(${isa}, ${CONDITION_${isa}})")
  endif()
endforeach()
if(NOT ISA_ROWS)
  message(FATAL_ERROR "FORERUN_BUILD_ISAS=${FORERUN_BUILD_ISAS} names none of: all;native;${ISAS}")
endif()
file(CONFIGURE OUTPUT generated/isas.h CONTENT "#define FORERUN_ISAS(ROW)${ISA_ROWS}\n")

install(TARGETS _core LIBRARY DESTINATION forerun)
# The GPU's kernels are compiled where they run.
install(DIRECTORY csrc DESTINATION forerun)
