// Defines a pool of persistent worker threads.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace forerun {

class Pool {
 public:
  using Work = std::function<void(int worker)>;

  // Makes a pool of `size` workers, of which the caller of run() is worker 0. A pool is crowded if
  // its workers must share cores.
  explicit Pool(int size, bool is_crowded = false);
  ~Pool();

  // Calls `work` on this thread and on each worker that turns up before this thread's call
  // returns, then waits for those. So `work` must claim its share, and finish the job if alone.
  void run(const Work& work);

  int size() const { return size_; }
  // Says whether the workers share cores, with each other or for now with other threads.
  bool is_crowded() const;

 private:
  class Crew;
  void leave_crew_if_forked();

  int size_;
  bool is_crowded_;
  int64_t owner_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace forerun
