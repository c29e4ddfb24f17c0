// Matmul over quantized weights, on integer dot products.
#pragma once

struct Int8Kernel {
  static constexpr int kRows = kByteRows;
  static constexpr Encoding kEncoding = Dot::kNarrow ? Encoding::PairedBytes : Encoding::Bytes;

  template <class D>
  static INLINE Words add_quad(Words sums, Words weights, Words inputs) {
    if constexpr (D::kNarrow) {
      return sums + D::widen(D::add(Words{}, weights, inputs));
    } else {
      return D::add(sums, D::kSigned ? weights ^ 0x80808080u : weights, inputs);
    }
  }

  template <int Rows>
  static void run(const Tile& tile) {
    Floats sums[Rows * kPanelVectors] = {};
    const auto* inputs = reinterpret_cast<const ByteGroup*>(tile.inputs);
    for (int group = 0; group < tile.groups; ++group, inputs += Rows) {
      const std::byte* block = find_block(tile, group, (kGroup + 2) * kPanel);
      prefetch_share(tile, group);
      Words dots[Rows][kPanelVectors];
      UNROLL for (int quad = 0; quad < kGroup / 4; ++quad) {
        Words weights[kPanelVectors];
        UNROLL for (int c = 0; c < kPanelVectors; ++c) {
          weights[c] = load<Words>(block + (quad * kPanelVectors + c) * kVectorBytes);
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Words input = splat(load<uint32_t>(inputs[r].values + 4 * quad));
          UNROLL for (int c = 0; c < kPanelVectors; ++c) {
            dots[r][c] = add_quad<Dot>(quad ? dots[r][c] : Words{}, weights[c], input);
            pin(dots[r][c]);
          }
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats zero = splat(inputs[r].total) * (Dot::kSigned ? 0.0f : -128.0f);
        UNROLL for (int c = 0; c < kPanelVectors; ++c) {
          const Floats scale = load_half(block + kGroup * kPanel + c * kVectorBytes / 2);
          Floats& sum = sums[r * kPanelVectors + c];
          sum = fma(fma(to_floats((Ints)dots[r][c]), splat(inputs[r].scale), zero), scale, sum);
        }
      }
    }
    finish_tile(tile, sums);
  }
};
