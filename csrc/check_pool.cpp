// Stresses the thread pool, for ThreadSanitizer. Jobs use plain memory, so any gap in the pool's ordering is a race.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "pool.h"

namespace {

using drafttree::Pool;

constexpr int kPoolsPerSize = 8;
constexpr int kJobsPerPool = 300;
constexpr int kMostTasks = 40;
constexpr auto kIdleTime = std::chrono::milliseconds(5);  // Long enough for the workers to stop spinning and sleep.

// Runs one job, and returns whether each task ran exactly once. Adds the tasks that each thread ran to `counts`.
bool run_job(Pool& pool, int tasks, bool yields, std::vector<long>& counts) {
  std::vector<int> runs(tasks);
  pool.run(tasks, [&](int task, int thread) {
    if (yields) std::this_thread::yield();  // Lets workers in, even on one core.
    ++runs[task];
    ++counts[thread];  // Like a device's scratch, this needs each thread to have its own index.
  });
  return std::ranges::count(runs, 1) == tasks;
}

// Runs a job in which every other task throws, and returns whether the caller gets one of the errors.
bool run_failing_job(Pool& pool) {
  try {
    pool.run(kMostTasks, [](int task, int) {
      if (task % 2) throw task;
    });
  } catch (int task) {
    return task % 2;
  }
  return false;
}

// Returns what went wrong, or null.
const char* stress(int threads) {
  std::minstd_rand random(threads);
  std::vector<long> counts(threads);
  for (int round = 0; round < kPoolsPerSize; ++round) {
    Pool pool(threads);
    // The first pool has no jobs, so it stops while its workers are starting.
    for (int job = 0; round > 0 && job < kJobsPerPool; ++job) {
      const int tasks = int(random() % (kMostTasks + 1));
      const bool yields = random() % 16 == 0;
      if (!run_job(pool, tasks, yields, counts)) return "a task did not run exactly once";
      if (random() % 20 == 0 && !run_failing_job(pool)) return "an error was lost";
      if (random() % 100 == 0) std::this_thread::sleep_for(kIdleTime);
    }
    if (round % 2 == 1) std::this_thread::sleep_for(kIdleTime);  // Stops with its workers asleep.
  }
  const long by_workers = std::accumulate(counts.begin() + 1, counts.end(), 0L);
  return threads > 1 && by_workers == 0 ? "no worker ran a task" : nullptr;
}

}  // namespace

int main() {
  int failures = 0;
  for (int threads : {1, 2, 3, 8}) {
    const char* fault = stress(threads);
    std::printf("pool of %d: %s\n", threads, fault ? fault : "ok");
    if (fault) ++failures;
  }
  return failures;
}
