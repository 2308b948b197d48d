# Chooses the Clang of the `ziglang` package, so that a source install on Windows needs no toolchain.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -X utf8 -c "import ziglang; print(ziglang.__path__[0])"
  OUTPUT_VARIABLE ZIG_FOLDER OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8
  RESULT_VARIABLE LACKS_ZIG)
if(LACKS_ZIG)
  message(FATAL_ERROR "Forerun needs a compiler: run `pip install ziglang`, or install a wheel.")
endif()
file(TO_CMAKE_PATH "${ZIG_FOLDER}/zig.exe" ZIG)

# Without a target, Zig would build for this CPU alone. It builds its libraries anew for each mode
# that it links in, so CMake's probes get the mode of a release too.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ --target=x86_64-windows-gnu -O3 -g0)
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "" FORCE)
set(CMAKE_CXX_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_APPEND "<CMAKE_AR> ar qs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
