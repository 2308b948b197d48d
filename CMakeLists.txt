cmake_minimum_required(VERSION 3.18)
project(forerun LANGUAGES NONE)

if(WIN32)
  message(FATAL_ERROR "On Windows, Forerun runs under WSL2: run `wsl --install`, and install there.")
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Forerun needs a C++17 compiler: run `sudo apt install g++` "
                      "(Fedora: `sudo dnf install gcc-c++`; macOS: `xcode-select --install`).")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The plan's records are defined in Python; C++ gets them from generated headers.
set(LAYOUT_SOURCE ${CMAKE_SOURCE_DIR}/src/forerun/layout.py)
set(LAYOUT_HEADERS ${CMAKE_BINARY_DIR}/generated/layout.h ${CMAKE_BINARY_DIR}/generated/all_ops.h)
add_custom_command(
  OUTPUT ${LAYOUT_HEADERS}
  COMMAND Python::Interpreter ${CMAKE_SOURCE_DIR}/csrc/generate_layout.py ${LAYOUT_SOURCE}
          ${CMAKE_BINARY_DIR}/generated
  DEPENDS ${LAYOUT_SOURCE} csrc/generate_layout.py)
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
  _core NOMINSIZE
  csrc/bindings.cpp
  csrc/runtime/isa.cpp
  csrc/runtime/numa.cpp
  csrc/runtime/pool.cpp
  csrc/runtime/probes.cpp
  csrc/runtime/program.cpp
  csrc/runtime/validate.cpp
  csrc/sampling/sampler.cpp
  csrc/speculation/suffix_index.cpp)
use_common_settings(_core)
target_link_libraries(_core PRIVATE Threads::Threads)

# Compiles the kernels against csrc/simd/<name>.h, to run where `condition` holds (see isa.cpp).
# Keep the list in order of rising demands: the last that can run is chosen, and of an inline
# function that several objects hold, the linker takes the first copy.
function(add_instruction_set name condition)
  string(JOIN " " flags ${ARGN})
  check_cxx_compiler_flag("${flags}" COMPILES_${name})
  if(NOT COMPILES_${name})
    message(WARNING "This compiler is too old for the ${name} kernels, which are left out.")
    return()
  endif()
  add_library(kernels_${name} OBJECT csrc/kernels/kernels.cpp)
  use_common_settings(kernels_${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE FORERUN_ISA=${name}
                                                     FORERUN_SIMD_HEADER="simd/${name}.h")
  set(ISA_ROWS "${ISA_ROWS} ROW(${name}, ${condition})" PARENT_SCOPE)
  target_link_libraries(_core PRIVATE kernels_${name})
endfunction()

include(CheckCXXCompilerFlag)
set(PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(PROCESSOR "${CMAKE_OSX_ARCHITECTURES}")
endif()
add_instruction_set(scalar "true" -O3)
if(PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(AVX2 "HAS(avx2) && HAS(fma)") # Every such CPU has F16C, and takes PREFETCHW.
  add_instruction_set(avx2 "${AVX2}" -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avxvnni "${AVX2} && cpuid_eax_has(7, 1, 4)" -mavx2 -mfma -mf16c -mprfchw -mavxvnni)
  add_instruction_set(
    avx512 "${AVX2} && HAS(avx512bw) && HAS(avx512dq) && HAS(avx512vl) && HAS(avx512vnni)"
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c -mprfchw)
elseif(PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon "has_dot_product()" -march=armv8.2-a+dotprod)
  if(NOT APPLE) # Apple's chips have not been shown to gain from it.
    add_instruction_set(i8mm "has_dot_product() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM)"
                        -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()
file(CONFIGURE OUTPUT generated/isas.h CONTENT "#define FORERUN_ISAS(ROW)${ISA_ROWS}\n")

install(TARGETS _core LIBRARY DESTINATION forerun)
