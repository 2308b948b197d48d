// Stands in for libnccl under NVIDIA's own bindings, beside the mock driver. Every rank has the
// same bytes as this one.
#include <dlfcn.h>

#include <cstring>
#include <vector>

namespace {

enum { kOk = 0, kCudaError = 1, kInvalidArgument = 4, kUint8 = 1, kIdBytes = 128 };
int num_ranks;

int copy(const char* name, void* target, const void* source, size_t bytes) {
  using Copy = int(void*, const void*, size_t);
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Copy*>(dlsym(driver, name))(target, source, bytes);
}

}  // namespace

extern "C" {
int ncclGetVersion(int* version) { return *version = 23000, kOk; }
const char* ncclGetErrorString(int) { return "a mock's error"; }
const char* ncclGetLastError(void*) { return ""; }
int ncclGetUniqueId(char* id) { return memset(id, 7, kIdBytes), kOk; }
int ncclCommInitRankScalable(int** comm, int ranks, int rank, int ids, const char* id, void*) {
  *(*comm = &num_ranks) = ranks;
  return rank < ranks && ids == 1 && id[kIdBytes - 1] == 7 ? kOk : kInvalidArgument;
}
// The driver's copies fail unless the card's context is the thread's.
int ncclAllGather(const void* source, char* target, size_t count, int type, int* comm,
                  void* stream) {
  if (type != kUint8 || comm != &num_ranks || stream) return kInvalidArgument;
  std::vector<char> own(count);
  int status = copy("cuMemcpyDtoH", own.data(), source, count);
  for (int rank = 0; rank < num_ranks; ++rank) {
    status |= copy("cuMemcpyHtoD", target + rank * count, own.data(), count);
  }
  return status ? kCudaError : kOk;
}
}
