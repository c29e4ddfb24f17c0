#include "pool.h"

#include <unistd.h>

#include <chrono>
#include <utility>

namespace drafttree {
namespace {

// How long a worker spins before it sleeps: longer than the Python work between two passes, but negligible when idle.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsBeforeYield = 512;

// Spins briefly, then offers the core to any thread that wants it.
void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads)
    : threads_(threads), owner_(getpid()), ranges_(threads), workers_(std::make_unique<std::vector<std::thread>>()) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_->emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == owner_) {
    stop();
  } else {
    (void)workers_.release();  // A forked child has the handles but not the threads.
  }
}

void Pool::stop() {
  stopping_ = true;
  epoch_ += 2;
  epoch_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

void Pool::launch(int tasks, const void* body, Call call) {
  if (tasks <= 1 || threads_ == 1) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  const auto start = std::chrono::steady_clock::now();
  body_ = body;
  call_ = call;
  for (int thread = 0; thread < threads_; ++thread) {
    ranges_[thread].next.store(int(int64_t{tasks} * thread / threads_), std::memory_order_relaxed);
    ranges_[thread].end = int(int64_t{tasks} * (thread + 1) / threads_);
  }
  ++epoch_;  // Opens the job, and publishes the writes above.
  if (sleeping_ > 0) epoch_.notify_all();
  drain(0);
  ++epoch_;  // A worker that arrives after this sees a closed job and touches nothing.
  int spins = 0;
  while (working_ > 0) {
    relax(spins);
    if (spins < kSpinsBeforeYield) ++spins;
  }
  parallel_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void Pool::drain(int thread) {
  for (int offset = 0; offset < threads_; ++offset) {
    TaskRange& range = ranges_[(thread + offset) % threads_];
    while (range.next.load(std::memory_order_relaxed) < range.end) {
      const int task = range.next.fetch_add(1, std::memory_order_relaxed);
      try {
        if (task < range.end) call_(body_, task, thread);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
    }
  }
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; epoch_ == seen; ++spins) {
      relax(spins);
      if (spins >= kSpinsBeforeYield && std::chrono::steady_clock::now() > deadline) {
        ++sleeping_;
        epoch_.wait(seen);
        --sleeping_;
      }
    }
    seen = epoch_;
    if (seen % 2 == 0) continue;
    // Announce first, and then check that the job is still open. `launch` closes first, and then checks `working_`.
    // Both are sequentially consistent, so either it waits for this worker, or this worker sees the job closed.
    ++working_;
    if (epoch_ == seen) drain(thread);
    --working_;
  }
}

}  // namespace drafttree
