// Matmul over quantized weights, on integer dot products.
//
// Activations are quantized to bytes too (`AsBytes`). For each span of 32 or 16 inputs, an output gains
//
//   input scale * weight scale * dot(input levels, weight levels - middle)      or, for formats with an offset,
//   input scale * weight scale * dot(input levels, weight levels) + weight offset * sum(inputs)
#pragma once

template <Format F>
struct ByteKernel {
  using T = Traits<F>;
  using Sum = Words;
  static constexpr int kRows = kByteRows;
  static constexpr int kBits = T::kBits;
  static constexpr int kProducts = 4;  // Per lane and instruction.
  static constexpr size_t kBlockBytes = T::kColumnBlockBytes * kPanel;
  static constexpr bool kOffset = T::kScaling == Scaling::Affine || T::kScaling == Scaling::KScaleMin;
  // Spans per group. Q6_K has a scale for each half, and 16-bit sums cannot hold 32 products of over five bits.
  static constexpr int kSpans = T::kScaling == Scaling::KScale16 || (Dot::kNarrow && kBits > 5) ? 2 : 1;
  // What the integer sum subtracts from each weight level, through its start value. Four-bit sums cannot overflow, so
  // they skip this. So do eight-bit levels where the instruction takes signed bytes: `read_quad` centres those.
  static constexpr int kCentre = kBits == 4 || (Dot::kSigned && kBits == 8) ? 0 : T::kMiddle;
  // Q4_0 centres in floats instead: adding -middle * sum(inputs) only turns a multiply into a multiply-add.
  static constexpr bool kLateCentre = kBits == 4 && !kOffset;
  using Encoding = AsBytes<kSpans, kCentre, kLateCentre ? -T::kMiddle : 1>;

  static INLINE Words multiply_add(Words sums, Words x) { return Dot::add(sums, x, x); }

  // One quad of levels for each column of the panel's vector `c`: `get_quad` in `ggml_blocks.h`, a column to a lane.
  static INLINE Words read_quad(const std::byte* block, int quad, int c) {
    const auto unit = [&](int index) { return load<Words>(block + (index * kPanelVectors + c) * kVectorBytes); };
    if constexpr (kBits == 8) return Dot::kSigned ? unit(quad) ^ 0x80808080u : unit(quad);
    constexpr int high = kBits - 4;
    const Words low = unit(quad % 4) >> quad / 4 * 4 & 0x0f0f0f0fu;
    if constexpr (high == 0) return low;
    const Words bits = unit(4 + quad * high / 8);
    const int at = quad * high % 8;
    return low | ((at < 4 ? bits << (4 - at) : bits >> (at - 4)) & ((1u << high) - 1) * 0x10101010u);
  }

  struct Scales {
    Floats scale, offset;
  };

  // The weight scale and offset of one span, for each column of the panel's vector `c`.
  static INLINE Scales read_scales(const std::byte* block, const std::byte* superblock, int span, int c) {
    const std::byte* first = block + 4 * T::kUnits * kPanel + c * sizeof(Halves);
    if constexpr (T::kHasSuperblock) {
      superblock += c * sizeof(Halves);
      const Words bytes = load_shorts(first);
      if constexpr (T::kScaling == Scaling::KScale16) {
        return {load_half(superblock) * to_floats((Ints)(bytes << (24 - 8 * span)) >> 24), Floats{}};
      }
      return {load_half(superblock) * to_floats((Ints)(bytes & 255u)),
              -(load_half(superblock + 2 * kPanel) * to_floats((Ints)(bytes >> 8)))};
    }
    return {load_half(first), kOffset ? load_half(first + 2 * kPanel) : Floats{}};
  }

  template <int Rows>
  static void run(const Tile& tile) {
    constexpr int quads = kGroup / 4 / kSpans;
    Floats sums[Rows * kPanelVectors] = {};
    Floats first_spans[Rows * kPanelVectors];  // Scaled dot products that wait for the second span.
    const auto* inputs = reinterpret_cast<const typename Encoding::Group*>(tile.inputs);
    for (int group = 0; group < tile.groups; ++group, inputs += Rows) {
      const std::byte* block = find_block(tile, group, kBlockBytes);
      const std::byte* superblock = tile.superblock + unsigned(group) / kSuperblockGroups * 4 * kPanel;
      prefetch_group(tile, group);
      if constexpr (T::kHasSuperblock) __builtin_prefetch(superblock + 512);
      UNROLL for (int span = 0; span < kSpans; ++span) {
        Words dots[Rows][kPanelVectors];
        UNROLL for (int quad = span * quads; quad < (span + 1) * quads; ++quad) {
          Words weights[kPanelVectors];
          UNROLL for (int c = 0; c < kPanelVectors; ++c)
            weights[c] = read_quad(block, quad, c);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Words input = broadcast(inputs[r].values + 4 * quad);
            UNROLL for (int c = 0; c < kPanelVectors; ++c) {
              if (quad % quads == 0) dots[r][c] = kCentre ? broadcast(&inputs[r].spans[span].start) : Words{};
              dots[r][c] = Dot::add(dots[r][c], weights[c], input);
              pin(dots[r][c]);
            }
          }
          if constexpr (Rows > 2) forget_loads();
        }
        UNROLL for (int c = 0; c < kPanelVectors; ++c) {
          auto [scale, offset] = read_scales(block, superblock, span, c);
          // An offset applies to uncentred levels, so the centre is added back.
          if constexpr (kOffset && kCentre) offset = fma(scale, splat(float(kCentre)), offset);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const auto& input = inputs[r].spans[span];
            const Floats dot = to_floats((Ints)Dot::widen(dots[r][c]));
            const Floats input_scale = splat(input.scale);
            Floats& sum = sums[r * kPanelVectors + c];
            Floats& first_span = first_spans[r * kPanelVectors + c];
            if constexpr (kSpans == 2 && !T::kHasSuperblock) {
              // Both spans have the same weight scale, so it is applied once, to their sum.
              if (span != 0) {
                sum = fma(fma(dot, input_scale, first_span), scale, sum);
              } else {
                first_span = dot * input_scale;
              }
            } else if constexpr (kOffset) {
              sum = fma(dot * input_scale, scale, fma(splat(input.total), offset, sum));
            } else if constexpr (kLateCentre) {
              sum = fma(fma(dot, input_scale, splat(input.total)), scale, sum);
            } else {
              sum = fma(dot * input_scale, scale, sum);
            }
          }
          forget_loads();
        }
      }
    }
    store_tile(tile, sums);
  }
};
