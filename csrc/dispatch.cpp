#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace drafttree {

namespace tables {
extern const Kernels portable, avx2, avx_vnni, avx512, avx512_vnni, neon, neon_dot;
extern const Matmul avx512_bf16;
}  // namespace tables

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifndef DRAFTTREE_AVX2_ONLY
#ifdef DRAFTTREE_EMULATE
  const bool avx512 = avx2, vnni = avx2, bf16 = avx2, short_vnni = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  [[maybe_unused]] const bool short_vnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
#endif
  static const Kernels with_bfloats = [] {
    Kernels kernels = tables::avx512_vnni;
    kernels.name = "avx512_bf16";
    kernels.matmul[int(Format::BF16)] = tables::avx512_bf16;
    return kernels;
  }();
  if (bf16) found.push_back(&with_bfloats);
  if (vnni) found.push_back(&tables::avx512_vnni);
  if (avx512) found.push_back(&tables::avx512);
#ifdef DRAFTTREE_AVX_VNNI
  if (short_vnni) found.push_back(&tables::avx_vnni);
#endif
#endif
  if (avx2) found.push_back(&tables::avx2);
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&tables::neon_dot);
#elif defined(__APPLE__)
  found.push_back(&tables::neon_dot);
#endif
  found.push_back(&tables::neon);
#endif
  found.push_back(&tables::portable);
  return found;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

}  // namespace drafttree
