// The one kernel source. It is compiled once per instruction set, with DRAFTTREE_ISA naming the set and
// DRAFTTREE_SIMD its primitives. All of it has internal linkage or the set's name, and none of it uses the standard
// library: a shared inline function could otherwise carry AVX-512 code onto a processor without it.
#pragma once

#include "../half.h"
#include "../kernels.h"
#include "../levels.h"

#if defined(DRAFTTREE_EMULATE)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#elif defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define QUOTE_(text) #text
#define QUOTE(text) QUOTE_(text)

namespace drafttree {
namespace {

// clang-format off
#include QUOTE(../simd/DRAFTTREE_SIMD.h)
#include "math.h"
#include "rows.h"
#include "encode.h"
#include "tile.h"
#include "matmul_float.h"
#include "matmul_bytes.h"
#include "quantize.h"
#include "attention.h"
#include "recurrence.h"
// clang-format on

}  // namespace

// The tile of a quantized format. These take most of the time to compile, so `tiles.cpp` does that in parts.
namespace DRAFTTREE_ISA {
template <Format F>
void byte_tile(const Tile& tile);
}

}  // namespace drafttree
