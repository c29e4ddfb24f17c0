// A lasting thread pool for short jobs.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

namespace drafttree {

// Each thread starts on its own run of consecutive tasks, so that it streams through memory, and then takes over
// what others have left. The caller works too, and never waits for a worker that has not begun: sleeping or
// descheduled workers (or none at all, after a fork) only make a job slower.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int threads() const { return threads_; }

  // The time so far in jobs that were shared out among the threads.
  double parallel_seconds() const { return parallel_seconds_; }

  // Calls body(task, thread) for each task. One job at a time. If tasks throw, this rethrows one of the errors.
  template <class Body>
  void run(int tasks, const Body& body) {
    launch(tasks, &body, [](const void* f, int task, int thread) { (*static_cast<const Body*>(f))(task, thread); });
  }

 private:
  using Call = void (*)(const void*, int, int);
  // The tasks [next, end) that one thread starts on. Other threads steal from it when their own range is empty.
  struct alignas(128) TaskRange {
    std::atomic<int> next{0};
    int end = 0;
  };

  void launch(int tasks, const void* body, Call call);
  void drain(int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  const int owner_;  // The process that has the workers.
  std::vector<TaskRange> ranges_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  alignas(128) std::atomic<uint32_t> epoch_{0};  // Odd while a job is open.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> failed_{false};  // Whoever sets it first writes `error_`.
  std::exception_ptr error_;
  alignas(128) double parallel_seconds_ = 0;
  alignas(128) std::atomic<int> working_{0};   // Workers that may be inside the job.
  alignas(128) std::atomic<int> sleeping_{0};  // Workers that may be blocked on `epoch_`.
};

}  // namespace drafttree
