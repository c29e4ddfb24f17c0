// The table of one instruction set's kernels.
#include "source.h"

namespace drafttree {
namespace {

template <class Pairs>
constexpr Matmul kFloats = matmul_of<FloatKernel<Pairs>>(FloatKernel<Pairs>::run);

template <Format F, decltype(Matmul::quantize) Quantize = nullptr>
constexpr Matmul kBytes = matmul_of<ByteKernel<F>>(DRAFTTREE_ISA::byte_tile<F>, Quantize);

// A table is read at run time, so two kernels serve all grid formats.
template <Format F>
constexpr Matmul kGrid = kBytes < Traits<F>::kHasScale16 ? Format::IQ2_S : Format::IQ4_XS > ;

}  // namespace

namespace tables {
#ifdef DRAFTTREE_BF16  // All else is as with VNNI alone.
extern const Matmul DRAFTTREE_ISA;
constinit const Matmul DRAFTTREE_ISA = kFloats<BFloatPairs>;
#else
using enum Format;
extern const Kernels DRAFTTREE_ISA;
constinit const Kernels DRAFTTREE_ISA = {
    .name = QUOTE(DRAFTTREE_ISA),
    .lanes = kLanes,
    // In the order of `Format`.
    // clang-format off
    .matmul = {kFloats<Widening<ReadF32>>, kFloats<Widening<ReadF16>>, kFloats<Widening<ReadBF16>>,
               kBytes<Q8_0, quantize<Q8_0>>, kBytes<Q4_0, quantize<Q4_0>>,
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
