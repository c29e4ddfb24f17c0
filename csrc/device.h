// One set of kernels, with the threads and scratch space that run them.
#pragma once

#include <array>
#include <chrono>
#include <mutex>
#include <vector>

#include "memory.h"
#include "pool.h"

namespace drafttree {

// The kinds of op whose time a profile tells apart.
enum class Work { matmuls, experts, attention, recurrence, sampling, other };
constexpr std::array kWorkNames{"matmuls", "experts", "attention", "recurrence", "sampling", "other"};

// Ops take a Device first. It serves one op at a time: callers on several threads hold `mutex`.
struct Device {
  Device(const Kernels& kernels, int threads) : kernels(kernels), pool(checked(threads)), scratch(threads) {}

  // Gives every thread `count` floats, before a job starts.
  void reserve_scratch(size_t count) {
    for (Buffer& buffer : scratch) buffer.reserve<float>(count);
  }

  const Kernels& kernels;
  Pool pool;
  Arena arena;
  std::vector<Buffer> scratch;
  std::array<Buffer, kFormats> encoded;
  std::array<double, kWorkNames.size()> seconds{};  // So far, in each kind of op.
  std::mutex mutex;

 private:
  static int checked(int threads) {
    require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
    return threads;
  }
};

// Adds its own lifetime to the device's time for one kind of op.
class Timed {
 public:
  Timed(Device& device, Work work) : total_(device.seconds[int(work)]) {}
  ~Timed() { total_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  double& total_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace drafttree
