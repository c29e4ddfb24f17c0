#include "dispatch.h"

#include <stdexcept>

#include "processor.h"

namespace drafttree {

namespace tables {
extern const Kernels DRAFTTREE_TABLES;  // The build lists those that it compiled, with commas.
extern const Matmul avx512_bf16;

static std::vector<Kernels> compiled() {
  std::vector<Kernels> all{DRAFTTREE_TABLES};
#ifdef DRAFTTREE_HAS_BF16
  Kernels& with_bfloats = all.emplace_back(avx512_vnni);
  with_bfloats.name = "avx512_bf16";
  with_bfloats.matmul[int(Format::BF16)] = avx512_bf16;
#endif
  return all;
}
}  // namespace tables

std::vector<std::string> runnable_kernels() { return processor_sets(); }

std::vector<const Kernels*> supported_kernels() {
  static const std::vector<Kernels>& compiled = *new auto(tables::compiled());  // A thread may use it during exit.
  std::vector<const Kernels*> found;
  for (const std::string& name : runnable_kernels()) {
    for (const Kernels& kernels : compiled) {
      if (name == kernels.name) found.push_back(&kernels);
    }
  }
  return found;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this build on this processor cannot run the kernels named " + name);
}

}  // namespace drafttree
