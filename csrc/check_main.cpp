// Runs the self-check on every supported set of kernels, without Python: for cross builds and emulators.
#include <cstdio>

#include "dispatch.h"
#include "selfcheck.h"

int main() {
  int failures = 0;
  for (const drafttree::Kernels* kernels : drafttree::supported_kernels()) {
    const std::string fault = drafttree::self_check(*kernels);
    std::printf("%s: %s\n", kernels->name, fault.empty() ? "ok" : fault.c_str());
    failures += !fault.empty();
  }
  return failures;
}
