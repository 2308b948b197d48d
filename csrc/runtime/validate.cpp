#include "runtime/plan.h"

namespace forerun {
namespace {

bool within(int64_t value, int64_t least, int64_t most) { return least <= value && value <= most; }

template <class Item>
const Item& item_of(const std::vector<Item>& items, int64_t index, const char* fault) {
  require(within(index, 0, int64_t(items.size()) - 1), fault);
  return items[index];
}

void validate_weight(const Weight& weight, int64_t bytes) {
  require(within(weight.channels, 1, kMaxExtent) && within(weight.columns, 1, kMaxExtent),
          "a weight's shape is out of range");
  const int64_t expected = weight.format
                               ? divide_up(weight.channels, kPanelChannels) * weight.panel_bytes()
                               : weight.columns * int64_t(sizeof(float));
  require(bytes == expected, "a weight's size does not fit its shape and format");
  require(reinterpret_cast<uintptr_t>(weight.data) % 4 == 0, "a weight is not aligned");
}

void validate_buffer(const Plan& plan, const Buffer& buffer) {
  require(within(buffer.width, 1, kMaxExtent) && within(buffer.encoding, 0, Encoding::kCount - 1) &&
              within(buffer.zero_point, 0, 128) && within(buffer.selected, 0, 1),
          "a buffer's description is out of range");
  const int64_t row_bytes = blocks_in(buffer) * block_bytes(buffer);
  require(within(buffer.stride, row_bytes, 8 * kMaxExtent) && buffer.stride % 16 == 0 &&
              buffer.offset % 16 == 0,
          "a buffer's rows overlap or are not aligned");
  require(within(buffer.offset, 0, plan.scratch_bytes - plan.rows * buffer.stride),
          "a buffer lies outside scratch memory");
}

void validate_instruction(const Kernels& kernels, const Plan& plan, const Instruction& op) {
  require(within(op.opcode, 0, Opcode::kCount - 1), "unknown opcode");
  require(!kAccessOf[op.opcode].is_collective ||
              (plan.ranks.gather && within(plan.ranks.count, 1, 4096)),
          "a collective has no ranks");
  kernels.ops[op.opcode].validate({plan}, op);
}

void validate_tile(const Plan& plan, const Task& task) {
  const Instruction& op = item_of(plan.instructions, task.instruction, "a task has no instruction");
  require(within(task.row_end, 1, plan.rows) && within(task.row_begin, 0, task.row_end),
          "a task's rows are out of range");
  int64_t columns = kMaxExtent;
  const int64_t kind = kAccessOf[op.opcode].columns;
  if (kind == Columns::kKvHeads) columns = plan.caches[op.cache].heads;
  if (kind == Columns::kChannels) columns = Operands{plan}.buffer(op.output).width;
  if (kind == Columns::kStateHeads) columns = divide_up(plan.buffers[op.output].width, op.size);
  if (kind == Columns::kChannels || kind == Columns::kExpertChannels) {
    require(task.column_begin % kPanelChannels == 0, "a product's task is not whole panels");
  }
  require(within(task.column_end, 0, columns) && within(task.column_begin, 0, task.column_end),
          "a task's columns are out of range");
  require(within(task.parts, 1, op.opcode == Opcode::kAttend ? kMaxParts : 1) &&
              within(task.part, 0, task.parts - 1),
          "a task's part is out of range");
}

// Checks that each task waits only for earlier ones. Workers claim in order, so none is then stuck.
void validate_order(const Plan& plan) {
  std::vector<int64_t> missing = plan.event_sizes;
  for (const Task& task : plan.tasks) {
    require(within(task.wait_end, 0, int64_t(plan.waits.size())) &&
                within(task.wait_begin, 0, task.wait_end),
            "a task's waits are out of range");
    for (int64_t wait = task.wait_begin; wait < task.wait_end; ++wait) {
      require(item_of(missing, plan.waits[wait], "a task waits for no event") == 0,
              "a task waits for an event that earlier tasks do not complete");
    }
    require(item_of(missing, task.signal, "a task signals no event") > 0,
            "an event has more tasks than its size");
    --missing[task.signal];
  }
}

}  // namespace

void Operands::that(bool condition, const char* fault) const { require(condition, fault); }

const Buffer& Operands::buffer(int64_t index) const {
  return item_of(plan.buffers, index, "an instruction names no buffer");
}

const Buffer& Operands::plain(int64_t index) const {
  require(buffer(index).encoding == Encoding::kRows, "an operand must be plain rows");
  return buffer(index);
}

const Buffer& Operands::per_token(int64_t index) const {
  require(!plain(index).selected, "an operand must have all of the step's rows");
  return buffer(index);
}

const Weight& Operands::matrix(int64_t index) const {
  const Weight& weight = item_of(plan.weights, index, "an instruction names no weight");
  require(weight.format, "a vector stands for a matrix");
  return weight;
}

const Weight& Operands::vector(int64_t index) const {
  const Weight& weight = item_of(plan.weights, index, "an instruction names no weight");
  require(!weight.format, "a matrix stands for a vector");
  return weight;
}

const KvCache& Operands::cache(int64_t index, bool is_pooled) const {
  const KvCache& cache = item_of(plan.caches, index, "an instruction names no cache");
  require(bool(cache.pooling) == is_pooled, "an instruction names a cache of another kind");
  return cache;
}

void Operands::same_shape(const Buffer& a, const Buffer& b) const {
  require(a.width == b.width && a.selected == b.selected, "operands differ in shape");
}

void Operands::has_width(const Buffer& buffer, int64_t width) const {
  require(buffer.width == width, "a buffer's width does not fit its instruction");
}

void Operands::activation(int64_t activation) const {
  require(within(activation, 0, Activation::kCount - 1), "unknown activation");
}

void Operands::angles(const Instruction& op, int64_t head_dim) const {
  require(within(head_dim, 1, kMaxHeadDim), "a head's size is out of range");
  require(plain(op.angles).width <= head_dim, "more angles than a head takes");
  require(plain(op.angles).selected == plain(op.input).selected, "operands differ in shape");
}

void Operands::state(int64_t offset, int64_t floats) const {
  require(plan.states.slots > 0 && within(offset, 0, plan.states.slot_floats - floats),
          "a recurrent state lies outside its slot");
}

void bind_caches(Plan& plan, const std::vector<Cache>& records, int64_t page_size, uint16_t* memory,
                 int64_t size) {
  check_page_size(page_size);
  plan.page_size = page_size;
  for (const Cache& record : records) {
    require(within(record.heads, 1, 4096) && within(record.head_dim, 1, kMaxCachedDim) &&
                within(record.latent_dim, 0, record.head_dim) &&
                (!record.pooling || (record.heads == 1 && record.pooling > 0 &&
                                     kSlabPositions % record.pooling == 0)) &&
                within(record.window, 0, kMaxExtent) &&
                within(record.group, 0, int64_t(records.size()) - 1),
            "a cache's shape is out of range");
    KvCache cache = {record, nullptr, 0};
    const int64_t page_slabs = page_size / kSlabPositions;
    const int64_t slab_bytes = record.pooling ? 4 * cache.pooled_slab_floats() : cache.slab_bytes();
    const int64_t page_halves = record.heads * page_slabs * slab_bytes / 2;
    require(within(record.offset, 0, size) &&
                within(record.pages, 1, (size - record.offset) / page_halves),
            "a cache lies outside its memory");
    cache.data = reinterpret_cast<uint8_t*>(memory + record.offset);
    cache.slabs = record.pages * page_slabs;
    plan.caches.push_back(cache);
  }
}

void validate(const Kernels& kernels, const Plan& plan) {
  require(within(plan.rows, 1, kMaxExtent) && plan.scratch_bytes >= 0,
          "a plan's size is out of range");
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    validate_weight(plan.weights[i], plan.weight_bytes[i]);
  }
  for (const Buffer& buffer : plan.buffers) validate_buffer(plan, buffer);
  for (const Instruction& op : plan.instructions) validate_instruction(kernels, plan, op);
  for (const Task& task : plan.tasks) validate_tile(plan, task);
  validate_order(plan);
}

}  // namespace forerun
