// Persistent worker threads.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>

namespace forerun {

class Pool {
 public:
  // The caller of run() is one of the `size` workers.
  explicit Pool(int size);
  ~Pool();

  // Calls `work` on this thread and on each worker that turns up before this thread's call
  // returns, then waits for those. So `work` must claim its share, and finish the job if alone.
  void run(const std::function<void()>& work);

  int size() const { return size_; }

 private:
  class Crew;
  void leave_crew_if_forked();

  int size_;
  pid_t owner_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace forerun
