// Tells CMake which kernels the building machine can run, as a list with the fastest first.
#include <cstdio>

#include "processor.h"

int main() {
  for (const std::string& name : drafttree::processor_sets()) std::printf("%s;", name.c_str());
}
