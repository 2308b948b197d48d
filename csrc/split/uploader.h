// Copies experts into their slots on a thread of its own, while steps go on.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "split/driver.h"

namespace forerun {

// An ExpertPart is one matrix or bias of all a layer's experts, and of all its slots.
struct ExpertPart {
  const uint8_t* experts;
  uint64_t slots;
  size_t bytes;  // of one
};

class Uploader {
 public:
  struct Job {
    int layer, expert, slot;
    const std::vector<ExpertPart>* parts;
    int status = 0;
  };

  explicit Uploader(const Driver& driver) : driver_(driver), thread_([this] { serve(); }) {}

  ~Uploader() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      is_stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  // A short queue keeps the bus on what was missed last.
  bool has_room() const { return num_under_way_ < 8; }

  void add(const Job& job) {
    const std::lock_guard<std::mutex> lock(mutex_);
    waiting_.push_back(job), ++num_under_way_;
    wake_.notify_one();
  }

  std::vector<Job> take_ended() {
    const std::lock_guard<std::mutex> lock(mutex_);
    num_under_way_ -= int(ended_.size());
    return std::exchange(ended_, {});
  }

 private:
  void serve() {
    for (std::unique_lock<std::mutex> lock(mutex_);;) {
      wake_.wait(lock, [&] { return is_stopping_ || !waiting_.empty(); });
      if (is_stopping_) return;
      Job job = waiting_.front();
      waiting_.pop_front();
      lock.unlock();
      job.status = copy(job);
      lock.lock();
      ended_.push_back(job);
    }
  }

  int copy(const Job& job) const {
    int status = driver_.push_context(driver_.context);
    if (status) return status;
    for (const auto& [experts, slots, bytes] : *job.parts) {
      if (status) break;
      status = driver_.upload_on(slots + job.slot * bytes, experts + job.expert * bytes, bytes,
                                 driver_.side_stream);
    }
    if (!status) status = driver_.wait_for(driver_.side_stream);
    void* context;
    driver_.pop_context(&context);
    return status;
  }

  const Driver driver_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> waiting_;
  std::vector<Job> ended_;
  int num_under_way_ = 0;  // Only the caller's thread reads and writes it.
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace forerun
