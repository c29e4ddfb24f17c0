// The parts common to all matmul kernels. Each output has its own lane and sums in order of the inner index,
// so its bits depend neither on the rows beside it nor on the thread that runs it.
//
// A kernel walks down its panel once, a block at a time, whatever the number of rows. So memory is read at an even
// pace, and overlaps with the arithmetic. Each block is multiplied in register tiles of a few rows by a few vectors of
// columns. Sums that the registers cannot hold wait in the L1 cache from one block to the next.
#pragma once

constexpr int kPanelVectors = kPanel / kLanes;
constexpr size_t kVectorBytes = sizeof(Words);

// How many vectors wide a register tile of this many rows is. Each vector needs a register per row, and one for its
// weights. Two more hold an input and a product.
constexpr int tile_vectors(int rows) {
  int vectors = kPanelVectors;
  while (vectors * (rows + 1) + 2 > kRegisters) vectors /= 2;
  return vectors;
}

// Calls body.operator()<rows>(), for up to kRegisterRows rows.
template <int Rows = kRegisterRows, class Body>
INLINE void with_rows(int rows, const Body& body) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_rows<Rows - 1>(rows, body);
  }
  body.template operator()<Rows>();
}

// Cuts rows into register tiles whose sizes differ by at most one.
template <int MostRows = kRegisterRows>
class RowTiles {
 public:
  explicit RowTiles(int rows) : count((rows + MostRows - 1) / MostRows), least_(rows / count), larger_(rows % count) {}

  // Whether one of several tiles can have this many rows. None is under half full.
  static constexpr bool can_have(int rows) { return 2 * rows >= MostRows; }

  // Calls body.operator()<rows>(first row, index of the tile) for each.
  template <class Body>
  INLINE void for_each(const Body& body) const {
    for (int index = 0, row = 0; index < count; ++index) {
      const int rows = least_ + (index < larger_);
      with_rows<MostRows>(rows, [&]<int Rows> { body.template operator()<Rows>(row, index); });
      row += rows;
    }
  }

  const int count;

 private:
  const int least_, larger_;
};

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

// Makes an array wait in memory across `forget_loads`, rather than compete for the registers.
INLINE void keep_in_memory(const void* array) { asm("" ::"r"(array)); }

// The address of the tile's weights for one group.
INLINE const std::byte* find_block(const Tile& tile, size_t group, size_t block_bytes) {
  const size_t block = tile.first_block + group, streams = tile.layout.streams;
  return tile.weights + (block & (streams - 1)) * tile.stream_bytes + (block >> __builtin_ctzl(streams)) * block_bytes;
}

// Weights are prefetched into the L2 cache, which can have more lines on their way than the L1. But Skylake, the only
// processor with AVX-512 and no VNNI, decodes about 5% faster if they go straight to the L1.
constexpr int kPrefetchLocality = kLanes == 16 && Dot::kNarrow ? 3 : 2;

INLINE void prefetch(const std::byte* start, size_t bytes) {
  UNROLL for (size_t line = 0; line < bytes; line += 64)
    __builtin_prefetch(start + line, 0, kPrefetchLocality);
}

uint32_t read_all(const std::byte* data, size_t size, const WeightLayout& layout) {
  constexpr size_t piece = 128;
  const size_t stream_bytes = size / layout.streams;
  Words seen{};
  for (size_t offset = 0; offset < stream_bytes; offset += piece) {
    for (const std::byte* start = data + offset; start < data + size; start += stream_bytes) {
      prefetch(start + layout.lead_bytes, piece);
      UNROLL for (size_t i = 0; i < piece; i += kVectorBytes)
        seen ^= load<Words>(start + i);
    }
  }
  return sum_lanes(seen);
}

// Applies the epilogue to sums of shape [rows][vectors], and stores them.
__attribute__((noinline)) void store_tile(const Tile& tile, const Floats* sums, int vectors) {
  const Epilogue& epilogue = tile.epilogue;
  for (int r = 0; r < tile.rows; ++r) {
    for (int c = 0; c < vectors; ++c) {
      const size_t at = r * tile.out_stride + c * kLanes;
      Floats value = *sums++ * epilogue.factor;
      if (epilogue.bias) value += load<Floats>(epilogue.bias + c * kLanes);
      if (epilogue.activation == Activation::softcap) value /= epilogue.scale;
      value = activate(epilogue.activation, value) * epilogue.scale;
      if (epilogue.multiply) value *= load<Floats>(epilogue.multiply + at);
      if (epilogue.residual) value += load<Floats>(epilogue.residual + at);
      store(tile.out + at, value);
    }
  }
}

// Runs ten independent chains of multiply-adds, to hide the instruction's latency. The recursion builds their sums
// as a parameter pack, because the compiler keeps arguments in registers and would keep an array in memory.
template <class Kernel, class... Sums>
INLINE double peak_throughput_loop(int rounds, Sums... sums) {
  if constexpr (sizeof...(sums) < 10) {
    return peak_throughput_loop<Kernel>(rounds, sums..., (typename Kernel::Sum)splat(uint32_t(sizeof...(sums)) << 26));
  } else {
    Words factor = splat(uint32_t(rounds) | 0x30003000u);
    for (int round = 0; round < rounds; ++round)
      ((pin(factor), sums = Kernel::multiply_add(sums, factor), pin(sums)), ...);
    [[maybe_unused]] volatile uint32_t used = sum_lanes((Words)(sums + ...));
    return double(rounds) * sizeof...(sums) * kLanes * Kernel::kProducts;
  }
}

template <class Kernel>
double peak_throughput(int rounds) {
  return peak_throughput_loop<Kernel>(rounds);
}

template <class Kernel>
constexpr Matmul matmul_of(decltype(Matmul::tile) tile, decltype(Matmul::quantize) quantize = nullptr) {
  using Encoding = typename Kernel::Encoding;
  return {tile,     Kernel::kColumns,       encode<Encoding>, sizeof(typename Encoding::Group),
          quantize, peak_throughput<Kernel>};
}
