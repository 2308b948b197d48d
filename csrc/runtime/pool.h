// Persistent worker threads.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>

namespace forerun {

class Pool {
 public:
  using Work = std::function<void(int worker)>;

  // The caller of run() is worker 0 of the `size`.
  explicit Pool(int size);
  ~Pool();

  // Calls `work` on this thread and on each worker that turns up before this thread's call
  // returns, then waits for those. So `work` must claim its share, and finish the job if alone.
  void run(const Work& work);

  int size() const { return size_; }

 private:
  class Crew;
  void leave_crew_if_forked();

  int size_;
  pid_t owner_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace forerun
