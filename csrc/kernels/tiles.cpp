// One part of an instruction set's quantized matmuls. The parts take about as long as each other to compile.
#include "source.h"

namespace drafttree::DRAFTTREE_ISA {

template <Format F>
void byte_tile(const Tile& tile) {
  ByteKernel<F>::run(tile);
}

#if DRAFTTREE_PART == 1
template void byte_tile<Format::Q8_0>(const Tile&);
template void byte_tile<Format::Q4_0>(const Tile&);
template void byte_tile<Format::Q4_1>(const Tile&);
template void byte_tile<Format::Q5_0>(const Tile&);
template void byte_tile<Format::Q5_1>(const Tile&);
template void byte_tile<Format::Q6_0>(const Tile&);
#elif DRAFTTREE_PART == 2
template void byte_tile<Format::Q3_K>(const Tile&);
template void byte_tile<Format::Q4_K>(const Tile&);
template void byte_tile<Format::Q5_K>(const Tile&);
template void byte_tile<Format::Q6_K>(const Tile&);
#elif DRAFTTREE_PART == 3
template void byte_tile<Format::Q2_K>(const Tile&);
template void byte_tile<Format::IQ4_NL>(const Tile&);
template void byte_tile<Format::IQ4_XS>(const Tile&);
template void byte_tile<Format::MXFP4>(const Tile&);
template void byte_tile<Format::NVFP4>(const Tile&);
template void byte_tile<Format::IQ2_S>(const Tile&);
#endif

}  // namespace drafttree::DRAFTTREE_ISA
