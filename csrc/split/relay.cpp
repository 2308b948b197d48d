#include "split/relay.h"

#include <memory>

namespace forerun {

int Relay::add_layer(int choices, ExpertCache cache, std::vector<ExpertPart> parts) {
  layers_.push_back({choices, std::move(cache), std::move(parts)});
  return int(layers_.size()) - 1;
}

int Relay::run(Pool& pool, Script& script) {
  if (const int status = driver_.push_context(driver_.context)) return status;
  const auto pop = [](const Driver* driver) {
    void* context;
    driver->pop_context(&context);
  };
  const std::unique_ptr<const Driver, decltype(pop)> pushed(&driver_, pop);
  for (const Action& action : script.actions) {
    if (const int status = take(pool, script, action)) return status;
  }
  return 0;
}

int Relay::take(Pool& pool, Script& script, const Action& action) {
  if (action.kind == ActionKind::kLaunch) return launch(script, action);
  if (action.kind == ActionKind::kCompute) {
    CpuPart& part = script.parts.at(action.number);
    part.program->run(pool, part.spans, script.scratch, script.scratch_bytes);
    return 0;
  }
  require(action.rows >= 0 && action.rows <= kMaxExtent && action.stride >= 0 &&
              action.stride <= 4 * kMaxExtent && action.host >= 0 &&
              action.host <= script.scratch_bytes - action.rows * action.stride,
          "an action's rows lie outside the scratch memory");
  uint8_t* rows = script.scratch + action.host;
  if (action.kind == ActionKind::kRoute) return route(action, reinterpret_cast<float*>(rows));
  const size_t bytes = action.rows * action.stride;
  return action.kind == ActionKind::kDownload ? driver_.download(rows, action.device, bytes)
                                              : driver_.upload(action.device, rows, bytes);
}

int Relay::launch(Script& script, const Action& action) const {
  void *kernel = reinterpret_cast<void*>(action.device),
       *arguments[] = {&script.arguments.at(action.number)};
  const auto call = [&](auto function, auto... extra) {
    return function(kernel, unsigned(action.blocks), 1, 1, unsigned(action.threads), 1, 1,
                    unsigned(action.shared_bytes), nullptr, arguments, extra...);
  };
  return action.is_cooperative ? call(driver_.launch_cooperative) : call(driver_.launch, nullptr);
}

// Leaves the CPU the choices that miss, and gives the GPU the slots of the others. The routes have
// just been downloaded, so no kernel is reading a slot that this may give away.
int Relay::route(const Action& action, float* routes) {
  for (const Uploader::Job& job : uploader_.take_ended()) {
    if (job.status) return job.status;
    layers_[job.layer].cache.arrive(job.expert);
  }
  auto& [choices, cache, parts] = layers_.at(action.number);
  const int64_t stride = action.stride / sizeof(float);
  require(stride >= choices, "a row has too few routes");
  slots_.assign(action.rows * stride, 0);
  cache.begin_step();
  for (int64_t first = 0; first < action.rows * stride; first += stride) {
    cache.begin_token();
    for (int64_t i = first; i < first + choices; ++i) {
      const int slot = cache.use(routes[i] >= 0 && routes[i] < kMaxExperts ? int(routes[i]) : -1);
      slots_[i] = float(slot);
      if (slot != kAbsent) routes[i] = kAbsent;
      ++(slot == kAbsent ? misses : hits);
    }
  }
  for (int expert; uploader_.has_room() && (expert = cache.admit()) != kAbsent; ++uploads) {
    uploader_.add({int(action.number), expert, cache.slot_of(expert), &parts});
  }
  return driver_.upload(action.device, slots_.data(), slots_.size() * sizeof(float));
}

}  // namespace forerun
