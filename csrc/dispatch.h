// The kernels that this build holds and this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace drafttree {

// Fastest first. The last is always "portable".
std::vector<const Kernels*> supported_kernels();

// The names of those that this processor can run, whether or not this build holds them. Fastest first.
std::vector<std::string> runnable_kernels();

const Kernels& find_kernels(const std::string& name);

}  // namespace drafttree
