// Stands in for libcuda under NVIDIA's own bindings, and runs kernels on the emulated device. It
// refuses what the driver's manual says the real one does. MOCK_* variables set its troubles.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

enum { kOk = 0, kInvalid = 1, kNotStarted = 3, kNoDevice = 100, kBadImage = 200, kNoContext = 201 };
enum { kNotFound = 500, kIllegalAddress = 700, kTooLarge = 720 };
constexpr int kMultiprocessors = 2;

long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }

template <class Function>
Function* emulated(const char* name) {
  static void* library = dlopen(getenv("MOCK_EMULATOR"), RTLD_NOW);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

struct Function {
  void* kernel;
  unsigned most_shared = 48 << 10;
};

bool is_started, is_lost;
thread_local int contexts;

int state() { return is_lost ? kIllegalAddress : contexts ? kOk : kNoContext; }

int copy(void* target, const void* source, size_t bytes, void* place) {
  if (state()) return state();
  using Copy = bool(void*, const void*, size_t, void*);
  return emulated<Copy>("emulator_copy")(target, source, bytes, place) ? kOk : kInvalid;
}

int launch(Function* function, unsigned blocks, bool is_flat, unsigned shared, void** arguments,
           bool is_cooperative) {
  if (state()) return state();
  if (!blocks || !is_flat || shared > function->most_shared) return kInvalid;
  if (is_cooperative && blocks > kMultiprocessors) return kTooLarge;
  using Launch = const char*(void*, void*, int, size_t, bool);
  is_lost = *emulated<Launch>("emulator_launch")(function->kernel, arguments[0], blocks, shared,
                                                 is_cooperative) ||
            getenv("MOCK_CRASH");
  return kOk;  // The next call hears of it.
}

}  // namespace

extern "C" {
int cuDriverGetVersion(int* version) { return *version = setting("MOCK_VERSION", 13000), kOk; }
int cuInit(unsigned) { return (is_started = setting("MOCK_DEVICES", 1)) ? kOk : kNoDevice; }
int cuDeviceGetCount(int* count) { return *count = 1, is_started ? kOk : kNotStarted; }
int cuDeviceGet(int* device, int index) { return *device = index, kOk; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Mock GPU"), kOk; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int capability = setting("MOCK_CAPABILITY", 86);
  *value = attribute == 75   ? capability / 10
           : attribute == 76 ? capability % 10
           : attribute == 16 ? kMultiprocessors
                             : attribute == 95;
  return kOk;
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &is_started, kOk; }
int cuCtxPushCurrent(void* context) { return context == &is_started ? ++contexts, kOk : kInvalid; }
int cuCtxPopCurrent(void**) { return contexts ? --contexts, kOk : kNoContext; }
int cuMemGetInfo(size_t* free, size_t* total) {
  return *free = setting("MOCK_FREE", 1 << 30), *total = 2ul << 30, state();
}
int cuMemAlloc(void** address, size_t bytes) {
  *address = emulated<void*(size_t, bool)>("emulator_allocate")(bytes, false);
  return bytes ? state() : kInvalid;
}
int cuMemFree(void* address) { return emulated<void(void*)>("emulator_free")(address), state(); }
int cuMemcpyHtoD(void* target, const void* source, size_t bytes) {
  return copy(target, source, bytes, target);
}
int cuMemcpyDtoH(uint8_t* target, void* source, size_t bytes) {
  const int result = copy(target, source, bytes, source);
  if (getenv("MOCK_WRONG_BIT")) target[0] ^= 1;
  return result;
}
int cuStreamCreate(void** stream, unsigned flags) {
  return *stream = &is_lost, flags == 1 ? state() : kInvalid;
}
int cuStreamSynchronize(void*) { return state(); }
int cuMemcpyHtoDAsync(void* target, const void* source, size_t bytes, void* stream) {
  return stream == &is_lost ? copy(target, source, bytes, target) : kInvalid;
}
int cuModuleLoadData(void** module, const char* image) {
  return *module = &is_lost, memcmp(image, "\177ELF", 4) ? kBadImage : state();
}
int cuModuleGetFunction(Function** function, void*, const char* name) {
  *function = new Function{reinterpret_cast<void*>(emulated<void()>(name))};
  return (*function)->kernel ? state() : kNotFound;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return attribute == 8 && value <= 99 << 10 ? function->most_shared = value, state() : kInvalid;
}
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned rows, unsigned planes, unsigned shared, void* stream, void** arguments,
                   void** extra) {
  const bool is_flat = y * z * rows * planes == 1 && threads == 256 && !stream && !extra;
  return launch(function, x, is_flat, shared, arguments, false);
}
int cuLaunchCooperativeKernel(Function* function, unsigned x, unsigned y, unsigned z,
                              unsigned threads, unsigned rows, unsigned planes, unsigned shared,
                              void* stream, void** arguments) {
  const bool is_flat = y * z * rows * planes == 1 && threads == 256 && !stream;
  return launch(function, x, is_flat, shared, arguments, true);
}
int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  static void* own = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return *function = dlsym(own, name), kOk;
}
int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags, int* found) {
  return *found = 0, cuGetProcAddress_v2(name, function, version, flags, found);
}
}
