// Which instruction sets this processor can run. The build asks too, through `probe.cpp`.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace drafttree {

// The names of their kernels, fastest first, whether or not this build holds them. The last is always "portable".
inline std::vector<std::string> processor_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef DRAFTTREE_EMULATE
  const bool avx512 = avx2, vnni = avx2, bf16 = avx2, short_vnni = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  [[maybe_unused]] const bool short_vnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
#endif
  if (bf16) names.push_back("avx512_bf16");
  if (vnni) names.push_back("avx512_vnni");
  if (avx512) names.push_back("avx512");
#ifdef DRAFTTREE_AVX_VNNI  // The compiler knows it.
  if (short_vnni) names.push_back("avx_vnni");
#endif
  if (avx2) names.push_back("avx2");
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon_dot");
#elif defined(__APPLE__)
  names.push_back("neon_dot");
#endif
  names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

}  // namespace drafttree
