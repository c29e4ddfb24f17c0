// One set of kernels, with the threads and scratch space that run them.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "memory.h"
#include "pool.h"

namespace drafttree {

// Ops take a Device first. It serves one op at a time: callers on several threads hold `mutex`.
struct Device {
  Device(const Kernels& kernels, int threads) : kernels(kernels), pool(checked(threads)), scratch(threads) {}

  // Gives every thread `count` floats, before a job starts: a job must not allocate.
  void reserve_scratch(size_t count) {
    for (Buffer& buffer : scratch) buffer.reserve<float>(count);
  }

  const Kernels& kernels;
  Pool pool;
  Arena arena;
  std::vector<Buffer> scratch;
  std::array<Buffer, kFormats> encoded;
  std::mutex mutex;

 private:
  static int checked(int threads) {
    require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
    return threads;
  }
};

// The rate, in bytes per second, at which the device's threads read `size` bytes of memory.
double read_bandwidth(Device& device, size_t size);

// The multiply-adds per second that the device's threads could do for this format, with nothing else to do.
double multiply_rate(Device& device, Format format);

}  // namespace drafttree
