// Matmul over fp32, fp16 and bf16 weights.
#pragma once

// Weight loaders, one per format. Inner indices go in pairs, because a bf16 unit holds two of them.
// `read` returns index `i` (0 or 1) of the pair at `pair`, as fp32, for each column of the panel's vector `c`.
struct ReadF32 {
  static constexpr size_t kPairBytes = 8 * kPanel;
  static INLINE Floats read(const std::byte* pair, int i, int c) {
    return load<Floats>(pair + (i * kPanelVectors + c) * kVectorBytes);
  }
};

struct ReadF16 {
  static constexpr size_t kPairBytes = 4 * kPanel;
  static INLINE Floats read(const std::byte* pair, int i, int c) {
    return load_half(pair + (i * kPanelVectors + c) * kVectorBytes / 2);
  }
};

struct ReadBF16 {
  static constexpr size_t kPairBytes = 4 * kPanel;
  static INLINE Floats read(const std::byte* pair, int i, int c) {
    const Words both = load<Words>(pair + c * kVectorBytes);
    return (Floats)(i ? both & 0xffff0000u : both << 16);
  }
};

// Accumulates a pair of inner indices in fp32, after widening the weights.
template <class Loader>
struct Widening {
  static constexpr int kRows = kFloatRows;
  using Encoding = AsFloats;
  static constexpr size_t kPairBytes = Loader::kPairBytes, kInputBytes = 4;
  static constexpr int kProducts = 1;

  static INLINE Floats multiply_add(Floats sums, Words x) { return fma((Floats)x, (Floats)x, sums); }

  template <int Rows>
  static INLINE void add_pair(Floats (&sums)[Rows][kPanelVectors], const std::byte* pair, const std::byte* inputs) {
    UNROLL for (int i = 0; i < 2; ++i) {
      Floats weights[kPanelVectors];
      UNROLL for (int c = 0; c < kPanelVectors; ++c)
        weights[c] = Loader::read(pair, i, c);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat(load<float>(inputs + (r * kGroup + i) * kInputBytes));
        UNROLL for (int c = 0; c < kPanelVectors; ++c)
          sums[r][c] = fma(weights[c], input, sums[r][c]);
      }
      if constexpr (Rows + 1 >= kRows) forget_loads();
    }
  }
};

#ifdef DRAFTTREE_BF16
// Accumulates a pair of inner indices with one bf16 dot product. Activations are rounded to bf16 for it.
struct BFloatPairs {
  static constexpr int kRows = kFloatRows;
  using Encoding = AsBFloats;
  static constexpr size_t kPairBytes = ReadBF16::kPairBytes, kInputBytes = 2;
  static constexpr int kProducts = 2;

  static INLINE Floats multiply_add(Floats sums, Words x) { return dot_bfloats(sums, x, x); }

  template <int Rows>
  static INLINE void add_pair(Floats (&sums)[Rows][kPanelVectors], const std::byte* pair, const std::byte* inputs) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Words input = splat(load<uint32_t>(inputs + r * kGroup * kInputBytes));
      UNROLL for (int c = 0; c < kPanelVectors; ++c) {
        sums[r][c] = dot_bfloats(sums[r][c], load<Words>(pair + c * kVectorBytes), input);
      }
    }
  }
};
#endif

template <class Pairs>
struct FloatKernel : Pairs {
  using Sum = Floats;

  template <int Rows>
  static void run(const Tile& tile) {
    Floats sums[Rows][kPanelVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < kPanelVectors; ++c)
        sums[r][c] = Floats{};
    }
    const std::byte* inputs = tile.inputs;
    const size_t step = tile.prefetch_step / (kGroup / 2);
    for (int group = 0; group < tile.groups; ++group, inputs += Rows * kGroup * Pairs::kInputBytes) {
      const std::byte* weights = find_block(tile, group, kGroup / 2 * Pairs::kPairBytes);
      const std::byte* ahead = prefetch_address(tile, group);
      _Pragma("GCC unroll 2") for (int i = 0; i < kGroup; i += 2, weights += Pairs::kPairBytes, ahead += step) {
        UNROLL for (size_t line = 0; line < Pairs::kPairBytes; line += 64)
          __builtin_prefetch(ahead + line);
        Pairs::add_pair(sums, weights, inputs + i * Pairs::kInputBytes);
      }
    }
    Floats done[Rows * kPanelVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < kPanelVectors; ++c)
        done[r * kPanelVectors + c] = sums[r][c];
    }
    store_tile(tile, done);
  }
};
