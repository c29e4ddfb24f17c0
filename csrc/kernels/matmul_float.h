// Matmul over fp32, fp16 and bf16 weights.
#pragma once

// A panel of floats is only as wide as a register tile, so that a few rows' sums can stay in registers all the way
// down.
constexpr int kFloatVectors = tile_vectors(kRegisterRows), kFloatPanel = kFloatVectors * kLanes;

// Weight loaders, one per format. Inner indices go in pairs, because a bf16 unit holds two of them.
// `read` returns index `i` (0 or 1) of the pair at `pair`, as fp32, for each column of the panel's vector `c`.
struct ReadF32 {
  static constexpr size_t kPairBytes = 8 * kFloatPanel;
  static INLINE Floats read(const std::byte* pair, int i, int c) {
    return load<Floats>(pair + (i * kFloatVectors + c) * kVectorBytes);
  }
};

struct ReadF16 {
  static constexpr size_t kPairBytes = 4 * kFloatPanel;
  static INLINE Floats read(const std::byte* pair, int i, int c) {
    return load_half(pair + (i * kFloatVectors + c) * kVectorBytes / 2);
  }
};

struct ReadBF16 {
  static constexpr size_t kPairBytes = 4 * kFloatPanel;
  static INLINE Floats read(const std::byte* pair, int i, int c) {
    const Words both = load<Words>(pair + c * kVectorBytes);
    return (Floats)(i ? both & 0xffff0000u : both << 16);
  }
};

// Accumulates a pair of inner indices in fp32, after widening the weights.
template <class Loader>
struct Widening {
  using Encoding = AsFloats;
  static constexpr size_t kPairBytes = Loader::kPairBytes, kInputBytes = 4;
  static constexpr int kProducts = 1;

  static INLINE Floats multiply_add(Floats sums, Words x) { return fma((Floats)x, (Floats)x, sums); }

  template <int Rows>
  static INLINE void add_pair(Floats (&sums)[Rows][kFloatVectors], const std::byte* pair, const std::byte* inputs) {
    UNROLL for (int i = 0; i < 2; ++i) {
      Floats weights[kFloatVectors];
      UNROLL for (int c = 0; c < kFloatVectors; ++c) {
        weights[c] = Loader::read(pair, i, c);
        if constexpr (Rows > 1) pin(weights[c]);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat(load<float>(inputs + (r * kGroup + i) * kInputBytes));
        UNROLL for (int c = 0; c < kFloatVectors; ++c)
          sums[r][c] = fma(weights[c], input, sums[r][c]);
      }
      if constexpr ((Rows + 2) * kFloatVectors + 2 > kRegisters) forget_loads();
    }
  }
};

#ifdef DRAFTTREE_BF16
// Accumulates a pair of inner indices with one bf16 dot product. Activations are rounded to bf16 for it.
struct BFloatPairs {
  using Encoding = AsBFloats;
  static constexpr size_t kPairBytes = ReadBF16::kPairBytes, kInputBytes = 2;
  static constexpr int kProducts = 2;

  static INLINE Floats multiply_add(Floats sums, Words x) { return dot_bfloats(sums, x, x); }

  template <int Rows>
  static INLINE void add_pair(Floats (&sums)[Rows][kFloatVectors], const std::byte* pair, const std::byte* inputs) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Words input = splat(load<uint32_t>(inputs + r * kGroup * kInputBytes));
      UNROLL for (int c = 0; c < kFloatVectors; ++c) {
        sums[r][c] = dot_bfloats(sums[r][c], load<Words>(pair + c * kVectorBytes), input);
      }
    }
  }
};
#endif

// Expands the blocks of a compressed bf16 panel (`bf12.h`), in order.
class Expander {
 public:
  static constexpr size_t kBlockBytes = kGroup * kFloatPanel * 3 / 2;

  explicit Expander(const Tile& tile) : escape_(tile.escapes) {
    uint8_t table[kVectorBytes] = {};
    for (size_t i = 0; tile.high_bytes && i < kVectorBytes; i += 16) __builtin_memcpy(table + i, tile.high_bytes, 16);
    high_bytes_ = load<Words>(table);
  }

  INLINE const std::byte* expand(const std::byte* block, int group) {
    constexpr size_t quad_bytes = 4 * kFloatPanel;
    const Words table = high_bytes_;
    for (int quad = 0; quad < 8; quad += 2, block += 3 * quad_bytes) {
      UNROLL for (int c = 0; c < kFloatVectors; ++c) {
        const Words codes = load<Words>(block + 2 * quad_bytes + c * kVectorBytes);
        UNROLL for (int half = 0; half < 2; ++half) {
          const Words low = load<Words>(block + half * quad_bytes + c * kVectorBytes);
          const Words high = look_up(table, codes >> 4 * half & 0x0f0f0f0fu);
          pairs_[2 * (quad + half)][c] = zip_low(low, high);
          pairs_[2 * (quad + half) + 1][c] = zip_high(low, high);
        }
      }
    }
    auto* values = reinterpret_cast<std::byte*>(pairs_);
    for (; escape_->group == group; ++escape_) store(values + 2 * escape_->index, escape_->value);
    return values;
  }

 private:
  Words pairs_[kGroup / 2][kFloatVectors];
  Words high_bytes_;
  const Escape* escape_;
};

template <class Pairs>
struct FloatKernel : Pairs {
  using Sum = Floats;
  static constexpr int kColumns = kFloatPanel;
  static constexpr size_t kPairBytes = Pairs::kPairBytes, kRowBytes = kGroup * Pairs::kInputBytes;

  // Hands out a panel's blocks in order, expanding them if they are compressed.
  class Blocks {
   public:
    explicit Blocks(const Tile& tile)
        : tile_(tile), expander_(tile), bytes_(tile.layout.bf12 ? Expander::kBlockBytes : kGroup / 2 * kPairBytes) {}

    struct Block {
      const std::byte *values, *ahead;
      size_t step;  // How far `ahead` moves for each pair of inner indices.
    };

    INLINE Block get(int group) {
      const std::byte* stored = find_block(tile_, group, bytes_);
      return {tile_.layout.bf12 ? expander_.expand(stored, group) : stored, stored + bytes_ + tile_.layout.lead_bytes,
              bytes_ / (kGroup / 2)};
    }

   private:
    const Tile& tile_;
    Expander expander_;
    const size_t bytes_;
  };
  using Block = typename Blocks::Block;

  // Adds the products of `groups` blocks to sums of shape [Rows][kFloatVectors].
  template <int Rows, class BlockOf>
  static INLINE void add_blocks(int groups, const BlockOf& block_of, const std::byte* inputs, Floats* saved) {
    Floats sums[Rows][kFloatVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < kFloatVectors; ++c)
        sums[r][c] = saved[r * kFloatVectors + c];
    }
    for (int group = 0; group < groups; ++group, inputs += Rows * kRowBytes) {
      auto [pair, ahead, step] = block_of(group);
      _Pragma("GCC unroll 2") for (int i = 0; i < kGroup; i += 2, pair += kPairBytes, ahead += step) {
        prefetch(ahead, kPairBytes);
        Pairs::add_pair(sums, pair, inputs + i * Pairs::kInputBytes);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < kFloatVectors; ++c)
        saved[r * kFloatVectors + c] = sums[r][c];
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void run_few_rows(const Tile& tile, Blocks& blocks, Floats* sums) {
    add_blocks<Rows>(tile.groups, [&](int group) { return blocks.get(group); }, tile.inputs, sums);
  }

  template <int Rows>
  [[gnu::noinline]] static void add_block(const Block& block, const std::byte* inputs, Floats* sums) {
    if constexpr (RowTiles<>::can_have(Rows)) add_blocks<Rows>(1, [&](int) { return block; }, inputs, sums);
  }

  static void run_many_rows(const Tile& tile, Blocks& blocks, Floats* sums) {
    const RowTiles row_tiles(tile.rows);
    const std::byte* inputs = tile.inputs;
    for (int group = 0; group < tile.groups; ++group, inputs += tile.rows * kRowBytes) {
      const Block block = blocks.get(group);
      row_tiles.for_each([&]<int Rows>(int row, int) {
        add_block<Rows>(block, inputs + row * kRowBytes, sums + row * kFloatVectors);
      });
    }
  }

  static void run(const Tile& tile) {
    Floats sums[kTileRows * kFloatVectors];
    __builtin_memset(sums, 0, tile.rows * kColumns * sizeof(float));
    Blocks blocks(tile);
    if (tile.rows > kRegisterRows) {
      run_many_rows(tile, blocks, sums);
    } else {
      with_rows(tile.rows, [&]<int Rows> { run_few_rows<Rows>(tile, blocks, sums); });
    }
    store_tile(tile, sums, kFloatVectors);
  }
};
