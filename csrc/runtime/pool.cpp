#include "runtime/pool.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "runtime/backoff.h"
#include "runtime/float_mode.h"
#include "runtime/system.h"

namespace forerun {

// A Crew holds a pool's helper threads. The atomics are sequentially consistent. Each handshake is
// "write mine, then read theirs" on both sides (work_ with inside_, round_ with sleepers_), so at
// least one side sees the other.
class Pool::Crew {
 public:
  explicit Crew(int helpers) {
    try {
      for (int i = 0; i < helpers; ++i) threads_.emplace_back([this, i] { serve(i + 1); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Crew() { stop(); }

  void run(const Work& work) {
    const std::lock_guard<std::mutex> one_job(running_);
    const IeeeMode mode;
    work_ = &work;
    start_round();
    work(0);
    work_ = nullptr;
    for (Backoff backoff; inside_ != 0;) backoff.wait();
  }

 private:
  void start_round() {
    ++round_;
    if (sleepers_ == 0) return;
    const std::lock_guard<std::mutex> lock(sleeping_);
    wake_.notify_all();
  }

  void await_round_after(uint64_t seen) {
    for (Backoff backoff; !backoff.is_long(); backoff.wait()) {
      if (round_ != seen) return;
    }
    std::unique_lock<std::mutex> lock(sleeping_);
    ++sleepers_;
    wake_.wait(lock, [&] { return round_ != seen; });
    --sleepers_;
  }

  void serve(int worker) {
    const IeeeMode mode;
    for (uint64_t seen = 0;;) {
      await_round_after(seen);
      seen = round_;
      if (stopping_) return;
      ++inside_;
      if (const auto* work = work_.load()) (*work)(worker);
      --inside_;
    }
  }

  void stop() {
    stopping_ = true;
    start_round();
    for (std::thread& thread : threads_) thread.join();
  }

  std::atomic<const Work*> work_{nullptr};
  std::atomic<uint64_t> round_{0};
  std::atomic<int> inside_{0}, sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex running_, sleeping_;
  std::condition_variable wake_;
  std::vector<std::thread> threads_;
};

Pool::Pool(int size, bool is_crowded) : size_(size), is_crowded_(is_crowded), owner_(process_id()) {
  if (size < 1 || size > 1024) throw std::invalid_argument("a pool has 1 to 1024 threads");
  crew_ = std::make_unique<Crew>(size - 1);
}

Pool::~Pool() { leave_crew_if_forked(); }

bool Pool::is_crowded() const { return is_crowded_ || Backoff::are_cores_shared(); }

// Abandons the crew after a fork. A forked child has none of the threads, and their locks may be
// held: it must not touch them.
void Pool::leave_crew_if_forked() {
  if (owner_ == process_id()) return;
  static_cast<void>(crew_.release());
  owner_ = process_id();
}

void Pool::run(const Work& work) {
  leave_crew_if_forked();
  if (!crew_) crew_ = std::make_unique<Crew>(size_ - 1);
  crew_->run(work);
}

}  // namespace forerun
