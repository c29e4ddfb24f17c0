// Which kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace drafttree {

// Fastest first. The last is always "portable".
std::vector<const Kernels*> supported_kernels();

const Kernels& find_kernels(const std::string& name);

}  // namespace drafttree
