// Runs a step whose parts take turns on a GPU and on the CPU.
//
// The host only ever waits for the GPU, and no kernel waits for the host. So a slow disk or a
// suspended process costs only time.
#pragma once

#include <deque>
#include <vector>

#include "runtime/program.h"
#include "split/expert_cache.h"
#include "split/uploader.h"

namespace forerun {

// A CpuPart is a program with the spans of its rows.
struct CpuPart {
  Program* program;
  std::vector<Span> spans;
};

// Holds all that a step's actions index.
struct Script {
  std::vector<Action> actions;
  std::vector<int64_t> arguments;  // of the launches
  std::vector<CpuPart> parts;
  uint8_t* scratch;  // which the parts share
  int64_t scratch_bytes;
};

class Relay {
 public:
  explicit Relay(const Driver& driver) : driver_(driver), uploader_(driver) {}

  // Returns the number by which a ROUTE action names the layer.
  int add_layer(int choices, ExpertCache cache, std::vector<ExpertPart> parts);

  // Returns 0, or the driver's code of the first failure.
  int run(Pool& pool, Script& script);

  int64_t hits = 0, misses = 0, uploads = 0;

 private:
  struct Layer {
    int choices;
    ExpertCache cache;
    std::vector<ExpertPart> parts;
  };

  int take(Pool& pool, Script& script, const Action& action);
  int launch(Script& script, const Action& action) const;
  int route(const Action& action, float* routes);

  const Driver driver_;
  std::deque<Layer> layers_;  // The uploader points into these, and so ends before them.
  std::vector<float> slots_;
  Uploader uploader_;
};

}  // namespace forerun
