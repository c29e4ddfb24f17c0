// Measurements of the machine: its limits, and which layout of weights it reads fastest.
#pragma once

#include "weight.h"

namespace drafttree {

// The rate, in bytes per second, at which the device's threads read `size` bytes of memory in the way that suits them.
double read_bandwidth(Device& device, size_t size);

// The multiply-adds per second that the device's threads could do for this format, with nothing else to do.
double multiply_rate(Device& device, Format format);

struct Trial {
  Format format;
  WeightLayout layout;
  int rows;
};

// The seconds per weight of each trial's matmul. The trials take turns, and read their way around `size` bytes of
// blank weights, so that each finds its own in memory rather than in a cache.
std::vector<double> time_matmuls(Device& device, std::span<const Trial> trials, size_t size);

}  // namespace drafttree
