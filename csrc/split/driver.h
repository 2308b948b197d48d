// Defines the calls to a GPU that a split step makes without Python.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

// A Driver holds the functions of CUDA's driver, or the emulated device's of the same signatures.
// Each returns 0, or the code of its failure.
struct Driver {
  using Launch = int(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                     unsigned shared_bytes, void* stream, void** arguments);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*launch)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments, void** extra);
  Launch* launch_cooperative;
  int (*download)(void* target, uint64_t source, size_t bytes);
  int (*upload)(uint64_t target, const void* source, size_t bytes);
  int (*upload_on)(uint64_t target, const void* source, size_t bytes, void* stream);
  int (*wait_for)(void* stream);
  void* context;
  void* side_stream;  // It runs beside the default stream, which has all kernels.
};

}  // namespace forerun
