// Defines the boundary with Python. src/forerun/_core.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "runtime/float_mode.h"
#include "runtime/isa.h"
#include "runtime/numa.h"
#include "runtime/probes.h"
#include "runtime/program.h"
#include "sampling/noise.h"
#include "sampling/sampler.h"
#include "speculation/suffix_index.h"
#include "split/relay.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

template <class Item>
using Array = nb::ndarray<Item, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Slots = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using WeightEntry = std::tuple<Array<const uint8_t>, std::optional<std::string>, int64_t, int64_t,
                               Array<const uint16_t>>;
using FactorsEntry = std::tuple<Array<const uint8_t>, Array<const uint8_t>, int64_t, bool, float>;
using RanksEntry = std::tuple<uintptr_t, uintptr_t, uintptr_t, int64_t>;

template <class Record>
std::vector<Record> records_of(const nb::bytes& bytes) {
  require(bytes.size() % sizeof(Record) == 0, "a plan's table is not whole records");
  std::vector<Record> records(bytes.size() / sizeof(Record));
  if (!records.empty()) std::memcpy(records.data(), bytes.c_str(), bytes.size());
  return records;
}

const Format* format_named(const Kernels& kernels, const std::string& name) {
  if (const Format* format = kernels.find_format(name.c_str())) return format;
  throw std::invalid_argument("no kernel reads the format '" + name + "'");
}

Logits logits_of(const Array<const float>& row) {
  require(row.size() >= 1 && row.size() <= size_t(kMaxExtent), "a row of logits is out of range");
  return {row.data(), int(row.size())};
}

struct Isa {
  const Kernels& kernels;
};

// A BoundProgram is a Program with the arrays that it points into, which it keeps alive.
struct BoundProgram {
  std::vector<WeightEntry> weights;
  Array<uint16_t> cache;
  std::optional<Slots> states;
  Program program;
};

void bind_program(BoundProgram* self, const Isa& isa, int64_t rows, int64_t scratch_bytes,
                  nb::bytes buffers, nb::bytes instructions, nb::bytes tasks,
                  std::vector<int64_t> waits, std::vector<int64_t> event_sizes,
                  std::vector<WeightEntry> weights, Array<uint16_t> cache, nb::bytes caches,
                  int64_t page_size, std::optional<RanksEntry> ranks, bool pages_experts,
                  std::optional<Slots> states) {
  Plan plan;
  if (ranks) {
    const auto [gather, byte_type, communicator, count] = *ranks;
    plan.ranks = {reinterpret_cast<decltype(Ranks::gather)>(gather), byte_type, communicator,
                  count};
  }
  plan.pages_experts = pages_experts;
  if (states) plan.states = {states->data(), int64_t(states->shape(0)), int64_t(states->shape(1))};
  plan.rows = rows;
  plan.scratch_bytes = scratch_bytes;
  plan.buffers = records_of<Buffer>(buffers);
  plan.instructions = records_of<Instruction>(instructions);
  plan.tasks = records_of<Task>(tasks);
  plan.waits = std::move(waits);
  plan.event_sizes = std::move(event_sizes);
  for (const auto& [data, format, channels, columns, grid] : weights) {
    const Format* kernel = format ? format_named(isa.kernels, *format) : nullptr;
    require(!kernel || int64_t(grid.size()) == kernel->grid_size, "a grid does not fit its format");
    plan.weights.push_back({data.data(), kernel, channels, columns, grid.data()});
    plan.weight_bytes.push_back(int64_t(data.size()));
  }
  bind_caches(plan, records_of<Cache>(caches), page_size, cache.data(), int64_t(cache.size()));
  new (self) BoundProgram{std::move(weights), cache, states, Program(isa.kernels, std::move(plan))};
}

// A BoundAdapter is an adapter's factors with the arrays that they point into.
struct BoundAdapter {
  std::vector<FactorsEntry> entries;
  std::vector<LoraFactors> factors;

  explicit BoundAdapter(std::vector<FactorsEntry> given) : entries(std::move(given)) {
    for (const auto& [a, b, rank, is_half, scale] : entries) {
      factors.push_back(
          {a.data(), b.data(), int64_t(a.size()), int64_t(b.size()), rank, is_half, scale});
    }
  }
};

void read_state(nb::handle given, Span& span) {
  std::tuple<int64_t, int64_t, int64_t, int64_t, std::vector<std::pair<int64_t, int64_t>>> fields;
  require(nb::try_cast(given, fields), "a span's state must be a StateUse of integers");
  const auto& [source, target, from, to, snapshots] = fields;
  span.state = {source, target, from, to};
  for (const auto& [position, slot] : snapshots) span.snapshots.push_back({position, slot});
}

std::vector<Span> read_spans(const nb::tuple& step_spans) {
  std::vector<Span> spans(step_spans.size());
  for (size_t i = 0; i < spans.size(); ++i) {
    const nb::object fields = step_spans[i];
    Span& span = spans[i];
    require(nb::try_cast(fields[0], span.tokens) && nb::try_cast(fields[1], span.start) &&
                nb::try_cast(fields[2], span.page_tables) &&
                nb::try_cast(fields[3], span.num_outputs) &&
                nb::try_cast(fields[4], span.uses_long_rope),
            "a span must be (tokens, start, page_tables, num_outputs) of integers, and a flag");
    if (nb::len(fields) > 6 && !fields[6].is_none()) read_state(fields[6], span);
    require(nb::len(fields) <= 8 || nb::try_cast(fields[8], span.first_seen),
            "a span's first_seen must be an integer");
    require(nb::len(fields) <= 9 || nb::try_cast(fields[9], span.is_block),
            "a span's is_block must be a flag");
  }
  return spans;
}

std::vector<Span> adapted_spans(const nb::tuple& step_spans, const nb::tuple& adapters) {
  std::vector<Span> spans = read_spans(step_spans);
  for (size_t i = 0; i < lesser(spans.size(), adapters.size()); ++i) {
    if (adapters[i].is_none()) continue;
    require(nb::isinstance<BoundAdapter>(adapters[i]), "an adapter must be an Adapter or None");
    const auto& factors = nb::cast<const BoundAdapter&>(adapters[i]).factors;
    spans[i].adapter = factors.data();
    spans[i].adapter_size = factors.size();
  }
  return spans;
}

std::vector<int32_t> run_program(BoundProgram& self, Pool& pool, const nb::tuple& step_spans,
                                 Array<uint8_t> scratch, std::optional<Array<int64_t>> timings,
                                 const nb::tuple& adapters) {
  require(!timings || timings->nbytes() == self.program.num_tasks() * sizeof(Timing),
          "the timings are not one for each task");
  const std::vector<Span> spans = adapted_spans(step_spans, adapters);
  const nb::gil_scoped_release release;
  return self.program.run(pool, spans, scratch.data(), int64_t(scratch.size()),
                          timings ? reinterpret_cast<Timing*>(timings->data()) : nullptr);
}

void bind_limits(StepLimits* self, int64_t rows, int64_t vocabulary, int64_t page_size,
                 int64_t state_slots, const std::vector<std::pair<int64_t, int64_t>>& groups) {
  check_page_size(page_size);
  new (self) StepLimits{rows, vocabulary, page_size, state_slots};
  for (const auto& [pages, window] : groups)
    self->groups.push_back({pages, greater<int64_t>(window, 0)});
}

nb::bytes lay_out_step(const StepLimits& limits, const nb::tuple& step_spans, uintptr_t address,
                       const std::vector<uintptr_t>& adapters) {
  std::vector<Span> spans = read_spans(step_spans);
  for (size_t i = 0; i < lesser(spans.size(), adapters.size()); ++i) {
    spans[i].adapter = reinterpret_cast<const LoraFactors*>(adapters[i]);
  }
  const std::vector<int64_t> words = lay_out(limits, spans, address);
  return nb::bytes(words.data(), words.size() * sizeof(int64_t));
}

// A BoundRelay is a Relay with all that its uploads touch, which it keeps alive.
struct BoundRelay {
  nb::object device_memory;
  std::vector<Array<const uint8_t>> experts;
  std::optional<Relay> relay;

  BoundRelay(const std::vector<uintptr_t>& calls, nb::object memory) : device_memory(memory) {
    Driver driver;
    require(calls.size() * sizeof calls[0] == sizeof driver, "a driver's calls are missing");
    std::memcpy(&driver, calls.data(), sizeof driver);
    relay.emplace(driver);
  }

  int add_layer(int choices, int count, int slots, double half_life,
                const std::vector<std::pair<Array<const uint8_t>, uint64_t>>& given) {
    ExpertCache cache(count, slots, half_life);
    std::vector<ExpertPart> parts;
    for (const auto& [array, address] : given) {
      parts.push_back({experts.emplace_back(array).data(), address, array.size() / count});
    }
    return relay.value().add_layer(choices, std::move(cache), std::move(parts));
  }

  int run(Pool& pool, nb::bytes actions, nb::bytes arguments,
          const std::vector<std::tuple<BoundProgram*, nb::tuple, nb::tuple>>& parts,
          Array<uint8_t> scratch) {
    Script script = {records_of<Action>(actions),
                     records_of<int64_t>(arguments),
                     {},
                     scratch.data(),
                     int64_t(scratch.size())};
    for (const auto& [bound, spans, adapters] : parts) {
      require(bound, "a part needs a program");
      script.parts.push_back({&bound->program, adapted_spans(spans, adapters)});
    }
    const nb::gil_scoped_release release;
    return relay.value().run(pool, script);
  }
};

}  // namespace
}  // namespace forerun

NB_MODULE(_core, module) {
  using namespace forerun;
  nb::set_leak_warnings(false);  // A daemon thread may still hold an engine at exit.
  module.def("supported_isas", supported_isas);
  module.def("interleave", [](Array<const uint8_t> data, uint64_t nodes) {
    const nb::gil_scoped_release release;
    return nodes != 0 && interleave(data.data(), data.size(), nodes);
  });

  nb::class_<Pool>(module, "Pool", nb::is_weak_referenceable())
      .def(nb::init<int, bool>())
      .def_prop_ro("size", &Pool::size);

  nb::class_<Isa>(module, "Isa")
      .def("__init__",
           [](Isa* self, const std::string& name) { new (self) Isa{kernels_for(name)}; })
      .def("argmax", [](const Isa& isa,
                        Array<const float> row) { return isa.kernels.argmax(logits_of(row)); })
      .def("sample",
           [](const Isa& isa, Array<const float> row, double temperature, double min_p,
              int64_t top_k, double top_p, uint64_t seed, uint64_t index, uint64_t position) {
             return sample(isa.kernels, logits_of(row), {temperature, min_p, top_k, top_p},
                           noise_key(seed, index, position));
           })
      .def("logprobs", [](const Isa& isa, Array<const float> row, int token,
                          int top) { return logprobs(isa.kernels, logits_of(row), token, top); })
      .def("search_scales",
           [](const Isa& isa, Array<const float> values, int least, int most, Array<float> scales) {
             const size_t size = scales.size() ? values.size() / scales.size() : 0;
             require(size >= 1 && size <= 256 && size * scales.size() == values.size(),
                     "the values are not whole groups");
             const nb::gil_scoped_release release;
             const IeeeMode mode;
             for (size_t i = 0; i < scales.size(); ++i) {
               scales.data()[i] =
                   isa.kernels.best_scale(values.data() + i * size, int(size), least, most);
             }
           })
      .def("multiply_adds",
           [](const Isa& isa, Pool& pool, int bits, int pieces) {
             const nb::gil_scoped_release release;
             return multiply_adds(isa.kernels, pool, bits, pieces);
           })
      .def("read_memory",
           [](const Isa& isa, Pool& pool, Array<const uint8_t> data, int streams, bool prefetch) {
             const nb::gil_scoped_release release;
             return read_memory(isa.kernels, pool, data.data(), data.size(), streams, prefetch);
           });

  nb::class_<SuffixIndex>(module, "SuffixIndex")
      .def(nb::init<>())
      .def("__len__", &SuffixIndex::size)
      .def_prop_ro("bytes", &SuffixIndex::bytes)
      .def("extend", &SuffixIndex::extend)
      .def("drop_oldest", &SuffixIndex::drop_oldest)
      .def("continuation", [](const SuffixIndex& self, const SuffixIndex& other, int depth,
                              int length, double factor, double min_chance) {
        return self.continuation(other, {depth, length, factor, min_chance});
      });

  nb::class_<StepLimits>(module, "StepLimits")
      .def("__init__", bind_limits)
      .def("lay_out", lay_out_step);

  nb::class_<ExpertCache>(module, "ExpertCache")
      .def(nb::init<int, int, double>())
      .def("begin_step", &ExpertCache::begin_step)
      .def("begin_token", &ExpertCache::begin_token)
      .def("use", &ExpertCache::use)
      .def("admit", &ExpertCache::admit)
      .def("arrive", &ExpertCache::arrive);

  nb::class_<BoundRelay>(module, "Relay")
      .def(nb::init<const std::vector<uintptr_t>&, nb::object>())
      .def("add_layer", &BoundRelay::add_layer)
      .def("run", &BoundRelay::run)
      .def("stop", [](BoundRelay& self) { self.relay.reset(); })
      .def_prop_ro("counts", [](BoundRelay& self) {
        const Relay& own = self.relay.value();
        return std::tuple(own.hits, own.misses, own.uploads);
      });

  nb::class_<BoundAdapter>(module, "Adapter").def(nb::init<std::vector<FactorsEntry>>());

  nb::class_<BoundProgram>(module, "Program")
      .def("__init__", bind_program, "isa"_a, "rows"_a, "scratch_bytes"_a, "buffers"_a,
           "instructions"_a, "tasks"_a, "waits"_a, "event_sizes"_a, "weights"_a,
           "cache"_a.noconvert(), "caches"_a, "page_size"_a, "ranks"_a.none() = nb::none(),
           "pages_experts"_a = false, "states"_a.noconvert().none() = nb::none())
      .def("run", run_program, "pool"_a, "spans"_a, "scratch"_a.noconvert(),
           "timings"_a.noconvert().none() = nb::none(), "adapters"_a = nb::tuple());
}
