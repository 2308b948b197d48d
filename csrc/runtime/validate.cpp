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
  const int64_t block_bytes =
      buffer.encoding >= Encoding::kStagedInt8 ? kStagedInt8Bytes : kBlockValues * sizeof(float);
  const int64_t row_bytes = divide_up(buffer.width, kBlockValues) * block_bytes;
  require(within(buffer.stride, row_bytes, 8 * kMaxExtent) && buffer.stride % 16 == 0 &&
              buffer.offset % 16 == 0,
          "a buffer's rows overlap or are not aligned");
  require(within(buffer.offset, 0, plan.scratch_bytes - plan.rows * buffer.stride),
          "a buffer lies outside scratch memory");
}

// The operands of one instruction, each checked as it is fetched.
struct Operands {
  const Plan& plan;
  const Instruction& op;

  const Buffer& buffer(int64_t index) const {
    return item_of(plan.buffers, index, "an instruction names no buffer");
  }
  const Buffer& plain(int64_t index) const {
    require(buffer(index).encoding == Encoding::kRows, "an operand must be plain rows");
    return buffer(index);
  }
  // Has a row for every token of the step, so that positions and pages apply to it.
  const Buffer& per_token(int64_t index) const {
    require(!plain(index).selected, "an operand must have all of the step's rows");
    return buffer(index);
  }
  const Weight& weight(int64_t index, bool is_matrix) const {
    const Weight& found = item_of(plan.weights, index, "an instruction names no weight");
    require((found.format != nullptr) == is_matrix, "a matrix and a vector are mixed up");
    return found;
  }
  void same_shape(const Buffer& a, const Buffer& b) const {
    require(a.width == b.width && a.selected == b.selected, "operands differ in shape");
  }
  void has_width(const Buffer& buffer, int64_t width) const {
    require(buffer.width == width, "a buffer's width does not fit its instruction");
  }
  void activation() const {
    require(within(op.activation, 0, Activation::kCount - 1), "unknown activation");
  }
  void angles() const {
    require(per_token(op.angles).width <= plan.cache.head_dim, "more angles than a head takes");
  }
  void cache_access() const {
    require(within(op.layer, 0, plan.cache.layers - 1), "a layer lies outside the cache");
    require(within(op.window, 0, kMaxExtent), "a window is out of range");
    if (op.angles != kAbsent) angles();
  }
  void product(int64_t index) const {
    const Weight& matrix = weight(index, true);
    const Buffer& input = buffer(op.input);
    require(
        input.encoding == matrix.format->encoding && input.zero_point == matrix.format->zero_point,
        "a product's input is not staged for its weight");
    require(input.selected == plain(op.output).selected, "operands differ in shape");
    has_width(input, matrix.columns);
    has_width(plain(op.output), matrix.channels);
  }
};

void validate_instruction(const Plan& plan, const Instruction& op) {
  const Operands is{plan, op};
  const int64_t kv_width = plan.cache.heads * plan.cache.head_dim;
  switch (op.opcode) {
    case Opcode::kEmbed:
      return is.has_width(is.per_token(op.output), is.weight(op.weight, true).columns);
    case Opcode::kAngles:
      return is.has_width(is.per_token(op.output), is.weight(op.weight, false).columns);
    case Opcode::kNorm:
      is.same_shape(is.plain(op.input), is.plain(op.output));
      require(op.bias == kAbsent ||
                  is.weight(op.bias, false).columns == is.weight(op.weight, false).columns,
              "a norm's bias and gains differ in size");
      return require(is.plain(op.input).width % is.weight(op.weight, false).columns == 0,
                     "a norm's groups do not fill its input");
    case Opcode::kStage:
      is.same_shape(is.plain(op.input), is.buffer(op.output));
      if (op.weight == kAbsent) return;
      return is.has_width(is.plain(op.input), is.weight(op.weight, false).columns);
    case Opcode::kLinear:
      is.product(op.weight);
      require(op.gains == kAbsent, "a product cannot norm its input");
      if (op.gate != kAbsent) {
        is.product(op.gate);
        is.activation();
        require(plan.weights[op.gate].format == plan.weights[op.weight].format,
                "a gate and its weight differ in format");
      }
      if (op.bias != kAbsent) is.has_width(is.plain(op.output), is.weight(op.bias, false).columns);
      if (op.second != kAbsent) is.same_shape(is.plain(op.second), is.plain(op.output));
      return;
    case Opcode::kRope:
      is.angles();
      is.same_shape(is.per_token(op.input), is.plain(op.output));
      return require(is.plain(op.input).width % plan.cache.head_dim == 0, "not whole heads");
    case Opcode::kStoreKv:
      is.cache_access();
      is.has_width(is.per_token(op.input), kv_width);
      is.has_width(is.per_token(op.second), kv_width);
      return require(op.output == kAbsent, "STORE_KV has no output");
    case Opcode::kAttend:
      is.cache_access();
      is.same_shape(is.per_token(op.input), is.plain(op.output));
      return require(is.plain(op.input).width % kv_width == 0, "not whole groups of heads");
    case Opcode::kActivate:
      is.activation();
      [[fallthrough]];
    case Opcode::kScale:
      return is.same_shape(is.plain(op.input), is.plain(op.output));
    case Opcode::kAdd:
    case Opcode::kMultiply:
      is.same_shape(is.plain(op.input), is.plain(op.output));
      return is.same_shape(is.plain(op.second), is.plain(op.output));
    case Opcode::kAllReduce:
      require(plan.ranks.gather && within(plan.ranks.count, 1, 4096), "an all-reduce has no ranks");
      return is.same_shape(is.plain(op.input), is.plain(op.output));
    case Opcode::kPad:
      require(is.plain(op.input).selected == is.plain(op.output).selected,
              "operands differ in shape");
      return require(within(op.window, 0, is.plain(op.output).width - is.plain(op.input).width),
                     "PAD's input lies outside its output");
    case Opcode::kSelect:
      is.has_width(is.per_token(op.input), is.plain(op.output).width);
      return require(is.plain(op.output).selected, "SELECT writes selected rows");
    case Opcode::kArgmax:
      return require(is.plain(op.input).selected && op.output == kAbsent,
                     "ARGMAX reads selected rows and has no output");
  }
  require(false, "unknown opcode");
}

void validate_tile(const Plan& plan, const Task& task) {
  const Instruction& op = item_of(plan.instructions, task.instruction, "a task has no instruction");
  require(within(task.row_end, 1, plan.rows) && within(task.row_begin, 0, task.row_end),
          "a task's rows are out of range");
  int64_t columns = kMaxExtent;
  if (op.opcode == Opcode::kStoreKv || op.opcode == Opcode::kAttend) columns = plan.cache.heads;
  if (op.opcode == Opcode::kLinear) {
    columns = plan.weights[op.weight].channels;
    require(task.row_begin % kTileRows == 0 && task.column_begin % kPanelChannels == 0 &&
                (task.row_end % kTileRows == 0 || task.row_end == plan.rows),
            "a product's task is not whole tiles and panels");
  }
  require(within(task.column_end, 0, columns) && within(task.column_begin, 0, task.column_end),
          "a task's columns are out of range");
}

// Workers claim tasks in order, so none is stuck if each waits only for earlier tasks.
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

void validate_cache_shape(const KvCache& cache) {
  require(within(cache.layers, 1, 4096) && within(cache.heads, 1, 4096) &&
              within(cache.head_dim, 1, kMaxHeadDim) && within(cache.page_size, 1, 65536) &&
              cache.page_size % kSlabPositions == 0,
          "the cache's shape is out of range");
}

void validate(const Plan& plan) {
  require(within(plan.rows, 1, kMaxExtent) && plan.scratch_bytes >= 0,
          "a plan's size is out of range");
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    validate_weight(plan.weights[i], plan.weight_bytes[i]);
  }
  for (const Buffer& buffer : plan.buffers) validate_buffer(plan, buffer);
  for (const Instruction& op : plan.instructions) validate_instruction(plan, op);
  for (const Task& task : plan.tasks) validate_tile(plan, task);
  validate_order(plan);
}

}  // namespace forerun
