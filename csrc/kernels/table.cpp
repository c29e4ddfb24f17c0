// The one kernel source. It is compiled once per instruction set, with DRAFTTREE_ISA naming the set and
// DRAFTTREE_SIMD its primitives. All of it has internal linkage and none of it uses the standard library:
// a shared inline function could otherwise carry AVX-512 code onto a processor without it.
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

template <Format F>
constexpr Matmul kBytes = matmul_of<ByteKernel<F>>();

// A table is read at run time, so two kernels serve all grid formats.
template <Format F>
constexpr Matmul kGrid = kBytes < Traits<F>::kHasScale16 ? Format::IQ2_S : Format::IQ4_XS > ;

}  // namespace

namespace tables {
#ifdef DRAFTTREE_BF16  // All else is as with VNNI alone.
extern const Matmul DRAFTTREE_ISA;
constinit const Matmul DRAFTTREE_ISA = matmul_of<FloatKernel<BFloatPairs>>();
#else
using enum Format;
extern const Kernels DRAFTTREE_ISA;
constinit const Kernels DRAFTTREE_ISA = {
    .name = QUOTE(DRAFTTREE_ISA),
    .lanes = kLanes,
    // In the order of `Format`.
    // clang-format off
    .matmul = {matmul_of<FloatKernel<Widening<ReadF32>>>(), matmul_of<FloatKernel<Widening<ReadF16>>>(),
               matmul_of<FloatKernel<Widening<ReadBF16>>>(),
               matmul_of<ByteKernel<Q8_0>>(quantize<Q8_0>), matmul_of<ByteKernel<Q4_0>>(quantize<Q4_0>),
               kBytes<Q4_1>, kBytes<Q5_0>, kBytes<Q5_1>, kBytes<Q6_0>,
               kBytes<Q2_K>, kBytes<Q3_K>, kBytes<Q4_K>, kBytes<Q5_K>, kBytes<Q6_K>,
               kBytes<IQ4_NL>, kBytes<IQ4_XS>, kBytes<MXFP4>, kBytes<NVFP4>,
               kGrid<IQ3_S>, kGrid<IQ3_XXS>, kGrid<IQ2_S>, kGrid<IQ2_XS>, kGrid<IQ2_XXS>, kGrid<IQ1_S>, kGrid<IQ1_M>},
    // clang-format on
    .rms_norm = rms_norm,
    .center = center,
    .add = add,
    .convolve = convolve,
    .gate = gate,
    .recur = recur,
    .recall = recall,
    .dot = dot,
    .rotate = rotate,
    .to_half = to_halves,
    .product = product,
    .scale_page = scale_page,
    .mask_page = mask_page,
    .exponentiate_page = exponentiate_page,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .add_noise = add_noise,
    .find_above = find_above,
    .read = read_all,
};
#endif
}  // namespace tables

}  // namespace drafttree
