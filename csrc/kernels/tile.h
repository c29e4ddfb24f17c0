// The parts common to all matmul kernels. Each output has its own lane and sums in order of the inner index,
// so its bits depend neither on the rows beside it nor on the thread that runs it.
#pragma once

constexpr int kPanel = kLanes * kPanelVectors;
constexpr size_t kVectorBytes = sizeof(Words);

// Stops the compiler from reordering a chain of sums, which would spill its terms to the stack.
template <class V>
INLINE void pin([[maybe_unused]] V& value) {
#ifdef DRAFTTREE_VECTOR_REGISTER
  asm("" : "+" DRAFTTREE_VECTOR_REGISTER(value));
#endif
}

// A compiler barrier. One load may hold two sets of weights, such as low and high nibbles. A full tile has no spare
// register to keep it in, and loading it again is cheaper than a spill.
INLINE void forget_loads() { asm("" ::: "memory"); }

// The address of the tile's weights for one group.
INLINE const std::byte* find_block(const Tile& tile, size_t group, size_t block_bytes) {
  const size_t block = tile.first_block + group;
  return tile.weights + block % kStreams * tile.stream_bytes + block / kStreams * block_bytes;
}

// Where to prefetch during one group. It rotates through the streams as `find_block` does.
INLINE const std::byte* prefetch_address(const Tile& tile, size_t group) {
  const size_t index = tile.first_block % kStreams + group;
  return tile.prefetch + index % kStreams * tile.stream_bytes + index / kStreams * tile.prefetch_step;
}

// Prefetches `prefetch_step` bytes of the coming weights, so that memory and arithmetic overlap.
INLINE void prefetch_group(const Tile& tile, int group) {
  const std::byte* start = prefetch_address(tile, group);
  for (size_t i = 0; i < tile.prefetch_step; i += 64) __builtin_prefetch(start + i);
}

// Applies the epilogue to sums of shape [rows][kPanelVectors], and stores them.
__attribute__((noinline)) void store_tile(const Tile& tile, const Floats* sums) {
  const Epilogue& epilogue = tile.epilogue;
  for (int r = 0; r < tile.rows; ++r) {
    for (int c = 0; c < kPanelVectors; ++c) {
      const size_t at = r * tile.out_stride + c * kLanes;
      Floats value = *sums++;
      if (epilogue.bias) value += load<Floats>(epilogue.bias + c * kLanes);
      value = activate(epilogue.activation, value) * epilogue.scale;
      if (epilogue.multiply) value *= load<Floats>(epilogue.multiply + at);
      if (epilogue.residual) value += load<Floats>(epilogue.residual + at);
      store(tile.out + at, value);
    }
  }
}

// Runs the instance of Kernel::run that has the tile's number of rows.
template <class Kernel, int Rows = Kernel::kRows>
void run_tile(const Tile& tile) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return run_tile<Kernel, Rows - 1>(tile);
  }
  Kernel::template run<Rows>(tile);
}

// Runs ten independent chains of multiply-adds, to hide the instruction's latency. The recursion builds their sums
// as a parameter pack, because the compiler keeps arguments in registers and would keep an array in memory.
template <class Kernel, class... Sums>
INLINE double peak_throughput_loop(int rounds, Sums... sums) {
  if constexpr (sizeof...(sums) < 10) {
    return peak_throughput_loop<Kernel>(rounds, sums..., (typename Kernel::Sum)splat(uint32_t(sizeof...(sums)) << 26));
  } else {
    Words factor = splat(uint32_t(rounds) | 0x30003000u);
    for (int round = 0; round < rounds; ++round) ((pin(factor), sums = Kernel::multiply_add(sums, factor)), ...);
    [[maybe_unused]] volatile uint32_t used = sum_lanes((Words)(sums + ...));
    return double(rounds) * sizeof...(sums) * kLanes * Kernel::kProducts;
  }
}

template <class Kernel>
double peak_throughput(int rounds) {
  return peak_throughput_loop<Kernel>(rounds);
}

template <class Kernel>
constexpr Matmul matmul_of(decltype(Matmul::quantize) quantize = nullptr) {
  using Encoding = typename Kernel::Encoding;
  return {run_tile<Kernel>, Kernel::kRows,          encode<Encoding>, sizeof(typename Encoding::Group),
          quantize,         peak_throughput<Kernel>};
}
