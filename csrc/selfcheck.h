// Compares a set of kernels with the portable ones, on a tiny case.
#pragma once

#include <string>

#include "kernels.h"

namespace drafttree {

// Empty if all is well. Otherwise it names the op that differs from the portable result, or whose result for a row
// depends on the other rows.
std::string self_check(const Kernels& kernels);

}  // namespace drafttree
