// Defines the emulated device: the instructions that its kernels call, and what the host may ask of
// it. backends/cuda/emulated.py compiles it. It does one thing at a time.
#include <chrono>
#include <mutex>

#include "gpu/emulator/instructions.h"
#include "gpu/emulator/scheduler.h"
#include "runtime/float_mode.h"
#include "simd/scalar.h"
#include "split/driver.h"

namespace forerun::gpu {
namespace {

std::mutex busy;
std::string omitted_file;
int omitted_line = 0;

// A compiler may put "./" before a file's name.
bool is_omitted(Site site) {
  return site.line == omitted_line && site.file + 2 * (site.file[0] == '.') == omitted_file;
}

int32_t (&own_words(int lane))[6] { return self->warp->words[self->warp->meeting.round % 2][lane]; }

// Multiplies what the lanes have left in their words, by the layout that gpu/nvidia.h describes.
void multiply_words(int32_t (&products)[16][8]) {
  int8_t rows[16][32], columns[8][32];
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const int32_t* words = own_words(lane);
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) std::memcpy(&rows[g + i % 2 * 8][4 * t + i / 2 * 16], words + i, 4);
    for (int i = 0; i < 2; ++i) std::memcpy(&columns[g][4 * t + i * 16], words + 4 + i, 4);
  }
  int16_t wide_rows[16][32], wide_columns[8][32];  // These the compiler multiplies in vectors.
  std::copy_n(rows[0], sizeof rows, wide_rows[0]);
  std::copy_n(columns[0], sizeof columns, wide_columns[0]);
  for (int i = 0; i < 16 * 8; ++i) {
    const int16_t* row = wide_rows[i / 8];
    products[i / 8][i % 8] = std::inner_product(row, row + 32, wide_columns[i % 8], 0);
  }
}

}  // namespace

int thread_index() { return self->index; }
int block_index() { return self->block->index; }
int num_blocks() { return grid.blocks; }
uint8_t* shared_memory() { return self->block->shared->start; }

int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void misaligned(const void* place) { fail_at("an access that is not aligned", place); }

Wide read_wide(const void* source) {
  check<false>(source, sizeof(Wide), sizeof(Wide));
  return *static_cast<const Wide*>(source);
}

void sync_warp(Site site) {
  Meeting& meeting = self->warp->meeting;
  if (!is_omitted(site)) meet(meeting, kWarpLanes, [&] { meeting.ordered = ++now; });
}

void sync_block(Site site) {
  if (is_omitted(site)) return;
  Block& block = *self->block;
  meet(block.meeting, kThreads, [&] {
    block.meeting.ordered = ++now;
    std::copy_n(block.acquired, kMostResident, block.known);
  });
}

// Lanes meet here and in multiply_32(), but as on a card that orders no memory.
int32_t exchange(int32_t value, int mask) {
  const int lane = self->index % kWarpLanes;
  const int32_t& other = own_words(lane ^ mask)[0];
  own_words(lane)[0] = value;
  meet(self->warp->meeting, kWarpLanes, [] {});
  return other;
}

float exchange(float value, int mask) {
  int32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits = exchange(bits, mask);
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

void multiply_32(const uint32_t (&a)[4], const uint32_t (&b)[2], int start, int (&sums)[4]) {
  const int lane = self->index % kWarpLanes;
  auto& products = self->warp->products[self->warp->meeting.round % 2];
  std::memcpy(own_words(lane), a, sizeof a);
  std::memcpy(own_words(lane) + 4, b, sizeof b);
  meet(self->warp->meeting, kWarpLanes, [&] { multiply_words(products); });
  for (int i = 0; i < 4; ++i)
    sums[i] = start + products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

// A copy poisons its target at once, and lands only when it is waited for.
void start_copy(void* target, const void* source) {
  if (!self->block->shared->holds(target, 16) || !allocation_of(source, 16)) {
    fail("a copy that is not from global to shared memory");
  }
  check<false>(source, 16, 16), check<true>(target, 16, 16);
  std::memset(target, 0xff, 16);
  self->copies.push_back({target, source});
}

void commit_copies(Site site) {
  if (!is_omitted(site)) self->groups.push_back(self->copies.size());
}

void land_copies(int pending, Site site) {
  auto& copies = self->copies;
  auto& groups = self->groups;
  if (int(groups.size()) <= pending || is_omitted(site)) return;
  const size_t landed = groups[groups.size() - pending - 1];
  for (size_t i = 0; i < landed; ++i) {
    check<true>(copies[i].target, 16, 16);
    std::memcpy(copies[i].target, copies[i].source, 16);
  }
  copies.erase(copies.begin(), copies.begin() + landed);
  groups.erase(groups.begin(), groups.end() - pending);
  for (size_t& end : groups) end -= landed;
}

// At a site that is left out, these two still count, but order nothing.
void add_release(uint32_t* counter, Site site) {
  if (!is_omitted(site)) grid.released[self->block->index] = self->block->meeting.ordered;
  ++*counter;
}

uint32_t load_acquire(const uint32_t* counter, Site site) {
  yield();
  if (!is_omitted(site)) std::copy_n(grid.released, kMostResident, self->block->acquired);
  return *counter;
}

// Only a wait that has run out does this. The step's results are then thrown away.
void set_bits(uint32_t* counter, uint32_t bits) { *counter |= bits, seeks_races = false; }

float from_half(uint16_t bits) {
  static const std::vector<float> kFloats = [] {
    std::vector<float> floats(1 << 16);
    for (int i = 0; i < 1 << 16; ++i) {
      const uint16_t halves[scalar::kLanes] = {uint16_t(i)};
      floats[i] = scalar::load_f16(halves)[0];
    }
    return floats;
  }();
  return kFloats[bits];
}

uint16_t to_half(float value) {
  uint16_t halves[scalar::kLanes];
  scalar::store_f16(halves, scalar::F32{value});
  return halves[0];
}

// Returns null if there is no room.
FORERUN_EXPORT void* emulator_allocate(size_t bytes, bool is_constant) {
  const std::lock_guard<std::mutex> lock(busy);
  if (void* start = allocations.emplace_back(bytes, is_constant).start) return start;
  allocations.pop_back();
  return nullptr;
}

FORERUN_EXPORT void emulator_free(void* start) {
  const std::lock_guard<std::mutex> lock(busy);
  last_found = nullptr;
  allocations.remove_if([&](const Region& region) { return region.start == start; });
}

// Copies to or from the host, and says whether the bytes at `place` lie in an allocation.
FORERUN_EXPORT bool emulator_copy(void* target, const void* source, size_t bytes, uint8_t* place) {
  const std::lock_guard<std::mutex> lock(busy);
  Region* region = allocation_of(place, bytes);
  if (!region) return false;
  poison(*region, place - region->start, bytes);
  std::memcpy(target, source, bytes);
  return true;
}

// Runs a kernel, and returns its fault, which is empty if it has none.
FORERUN_EXPORT const char* emulator_launch(Kernel kernel, const Launch* launch, int blocks,
                                           size_t shared_bytes, bool is_cooperative) {
  if (blocks < 1 || blocks > (is_cooperative ? kMostResident : 1 << 16) ||
      shared_bytes > kMostSharedBytes) {
    return "a launch that does not fit the device";
  }
  const std::lock_guard<std::mutex> lock(busy);
  const IeeeMode mode;
  grid = {kernel, *launch, blocks, {}, 0, {}}, seeks_races = true, ++now;
  for (Region& region : allocations) region.fresh = now;
  std::vector<int> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffling);
  const int resident = is_cooperative ? blocks : 1;
  for (int first = 0; first < blocks && grid.fault.empty(); first += resident) {
    run_blocks(&order[first], resident, shared_bytes);
  }
  return grid.fault.c_str();
}

// Writes the calls of a Driver. After one has failed, emulator_fault() says why.
FORERUN_EXPORT void emulator_driver(Driver* driver) {
  static const auto start = [](void* kernel, unsigned blocks, unsigned shared_bytes,
                               void** arguments, bool is_cooperative) {
    return int(*emulator_launch(reinterpret_cast<Kernel>(kernel), static_cast<Launch*>(*arguments),
                                blocks, shared_bytes, is_cooperative) != 0);
  };
  static const auto upload = [](uint64_t target, const void* source, size_t bytes) {
    uint8_t* place = reinterpret_cast<uint8_t*>(target);
    return int(!emulator_copy(place, source, bytes, place));
  };
  using U = unsigned;
  *driver = {[](void*) { return 0; },
             [](void**) { return 0; },
             [](void* kernel, U blocks, U, U, U, U, U, U shared, void*, void** arguments, void**) {
               return start(kernel, blocks, shared, arguments, false);
             },
             [](void* kernel, U blocks, U, U, U, U, U, U shared, void*, void** arguments) {
               return start(kernel, blocks, shared, arguments, true);
             },
             [](void* target, uint64_t source, size_t bytes) {
               uint8_t* place = reinterpret_cast<uint8_t*>(source);
               return int(!emulator_copy(target, place, bytes, place));
             },
             upload,
             [](uint64_t target, const void* source, size_t bytes, void*) {
               return upload(target, source, bytes);
             },
             [](void*) { return 0; },
             nullptr,
             nullptr};
}

FORERUN_EXPORT const char* emulator_fault() { return grid.fault.c_str(); }

// Leaves out a Site from now on, or none for line 0.
FORERUN_EXPORT void emulator_omit(const char* file, int line) {
  omitted_file = file, omitted_line = line;
}

}  // namespace forerun::gpu
