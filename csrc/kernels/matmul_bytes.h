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
  static constexpr int kColumns = kPanel;
  static constexpr int kBits = T::kBits;
  static constexpr int kProducts = 4;  // Per lane and instruction.
  static constexpr size_t kBlockBytes = T::kColumnBlockBytes * kPanel;
  static constexpr size_t kSuperblockBytes = 2 * T::kSuperblockHalves * kPanel;
  static constexpr bool kOffset = T::kHasOffset;
  // Spans per group. Some formats have a scale for each half, and 16-bit sums cannot hold 32 products of over five
  // bits.
  static constexpr int kSpans = T::kHasScale16 || (Dot::kNarrow && T::kLevelBits > 5) ? 2 : 1;
  // Whether levels are centred before the product, which they are if they fill a byte and it takes signed bytes.
  static constexpr bool kSignedLevels = Dot::kSigned && T::kLevelBits == 8;
  // Q4_0 centres in floats: adding -middle * sum(inputs) only turns a multiply into a multiply-add.
  static constexpr bool kLateCentre = F == Format::Q4_0;
  // Otherwise the integer sum subtracts this from each weight level, through its start value. Formats with an offset
  // need that only where their sums could overflow.
  static constexpr int kCentre = kSignedLevels || kLateCentre || (kOffset && kBits <= 4) ? 0 : T::kMiddle;
  using Encoding = AsBytes<kSpans, kCentre, kLateCentre ? -T::kMiddle : 1>;

  static INLINE Words multiply_add(Words sums, Words x) { return Dot::add(sums, x, x); }

  using Input = typename Encoding::Group;
  // With nothing to unpack, a taller tile would save little, and would leave no register to spare.
  using SmallTiles = RowTiles<(2 * kRegisterRows + 2) / 3>;

  // The most rows that go straight from a packed block. Each number of them takes long to compile, so rare formats
  // have half as many.
  static constexpr bool kIsRare = F == Format::Q4_1 || F == Format::Q5_1 || F == Format::Q6_0 || F == Format::Q2_K ||
                                  F == Format::IQ4_NL || F == Format::NVFP4 || F == Format::IQ2_S;
  static constexpr int kFewRows = kIsRare ? kRegisterRows / 2 : kRegisterRows;

  // A block as it lies in memory. Each method gives a column to a lane, for the panel's vector `c`.
  class Packed {
   public:
    INLINE explicit Packed(const Tile& tile) {
      if constexpr (T::kHasTable) {
        uint8_t levels[kVectorBytes];
        for (size_t i = 0; i < kVectorBytes; ++i)
          levels[i] = tile.table->values[i % 16] + (kSignedLevels ? 0 : T::kMiddle);
        table_ = load<Words>(levels);
      }
    }

    // Moves to a group's block.
    INLINE void seek(const Tile& tile, int group) {
      block_ = find_block(tile, group, kBlockBytes);
      ahead_ = block_ + kBlockBytes + tile.layout.lead_bytes;
      const std::byte* halves = tile.superblock + group / kSuperblockGroups * kSuperblockBytes;
      if constexpr (T::kScaling == Scaling::KScale) {
        scales_ = halves + (1 + group % kSuperblockGroups / 2) * 2 * kPanel;
        byte_ = group % 2;
      }
      if (!T::kHasSuperblock || group % kSuperblockGroups) return;
      prefetch(halves + 1024, kSuperblockBytes);
      UNROLL for (int c = 0; c < kPanelVectors; ++c, halves += sizeof(Halves)) {
        d_[c] = load_half(halves);
        if constexpr (kOffset) minus_dmin_[c] = -load_half(halves + 2 * kPanel);
      }
    }

    // Prefetches one of the equal parts of a later block. In one burst, they would hold up the arithmetic.
    INLINE void prefetch_part(int part, int parts) const {
      constexpr int lines = kBlockBytes / 64;
      const int first = lines * part / parts;
      prefetch(ahead_ + 64 * first, 64 * (lines * (part + 1) / parts - first));
    }

    INLINE Words quad(int quad, int c) const {
      const auto unit = [&](int index) { return load<Words>(block_ + (index * kPanelVectors + c) * kVectorBytes); };
      const Words levels = unpack_quad<kBits>(unit, quad);
      if constexpr (T::kHasTable) return look_up(table_, levels);
      return kSignedLevels ? levels ^ 0x80808080u : levels;
    }

    INLINE Floats scale(int span, int c) const {
      if constexpr (T::kScaling == Scaling::PowerOfTwo) {
        return (Floats)(load_shorts(field(0, c)) << 16);
      } else if constexpr (T::kScaling == Scaling::Fp8Scale16) {  // As `from_fp8_scale`, with no subnormal on the way.
        const Words bits = unsigned_bits(c, 8 * span, 255);
        return bits < 8u ? to_floats((Ints)bits) * 0x1p-10f : (Floats)((bits << 20) + (119u << 23));
      } else if constexpr (T::kScaling == Scaling::KScale) {
        return d_[c] * signed_byte(scales_ + c * sizeof(Halves), byte_);
      } else if constexpr (T::kScaling == Scaling::KScale16) {
        return d_[c] * signed_byte(field(0, c), span);
      } else if constexpr (T::kHasMin) {
        return d_[c] * to_floats((Ints)(T::kHasScale16 ? unsigned_bits(c, 8 * span, 15) : unsigned_bits(c, 0, 255)));
      } else {
        return load_half(field(0, c));
      }
    }

    INLINE Floats offset(int span, int c) const {
      const Words min = T::kHasScale16 ? unsigned_bits(c, 8 * span + 4, 15) : load_shorts(field(0, c)) >> 8;
      const Floats stored = T::kHasMin ? minus_dmin_[c] * to_floats((Ints)min) : load_half(field(1, c));
      // An offset applies to uncentred levels, so the centre is added back.
      return kCentre ? fma(scale(0, c), splat(float(kCentre)), stored) : stored;
    }

   private:
    INLINE const std::byte* field(int index, int c) const {
      return block_ + (4 * T::kUnits + 2 * index) * kPanel + c * sizeof(Halves);
    }
    INLINE Words unsigned_bits(int c, int shift, uint32_t mask) const {
      return load_shorts(field(0, c)) >> shift & mask;
    }
    static INLINE Floats signed_byte(const std::byte* fields, int byte) {
      return to_floats((Ints)(load_shorts(fields) << (24 - 8 * byte)) >> 24);
    }

    const std::byte *block_, *ahead_;
    const std::byte* scales_;  // For KScale: the superblock's fields with this group's scales...
    int byte_;                 // ...and their byte in those.
    Words table_ = {};         // The level of each code, in every 16 bytes.
    Floats d_[kPanelVectors] = {}, minus_dmin_[kPanelVectors] = {};  // A K-quant's superblock scales.
  };

  // A block with a byte for each level and floats for scales, for when several register tiles will read it.
  class Unpacked {
   public:
    INLINE explicit Unpacked(const Packed& packed) : packed_(packed) {
      UNROLL for (int c = 0; c < kPanelVectors; ++c) {
        packed.prefetch_part(c, kPanelVectors);
        UNROLL for (int quad = 0; kBits < 8 && quad < 8; ++quad)
          quads_[quad][c] = packed.quad(quad, c);
        UNROLL for (int span = 0; span < kSpans; ++span) {
          scales_[span][c] = packed.scale(span, c);
          if constexpr (kOffset) offsets_[span][c] = packed.offset(span, c);
        }
      }
    }
    INLINE void prefetch_part(int, int) const {}
    INLINE Words quad(int quad, int c) const { return kBits < 8 ? quads_[quad][c] : packed_.quad(quad, c); }
    INLINE Floats scale(int span, int c) const { return scales_[span][c]; }
    INLINE Floats offset(int span, int c) const { return offsets_[span][c]; }

   private:
    const Packed& packed_;
    Words quads_[8][kPanelVectors];
    Floats scales_[kSpans][kPanelVectors], offsets_[kSpans][kPanelVectors];
  };

  // Adds one span's dot product to a sum. Where both spans have one weight scale, the first waits in `first_span`.
  static INLINE void add_span(int span, Floats dot, Floats input_scale, Floats total, Floats scale, Floats offset,
                              Floats& first_span, Floats& sum) {
    if constexpr (kSpans == 2 && !T::kHasScale16) {
      if (span == 0) {
        first_span = dot * input_scale;
      } else {
        sum = fma(fma(dot, input_scale, first_span), scale, sum);
      }
    } else if constexpr (kOffset) {
      sum = fma(dot * input_scale, scale, fma(total, offset, sum));
    } else if constexpr (kLateCentre) {
      sum = fma(fma(dot, input_scale, total), scale, sum);
    } else {
      sum = fma(dot * input_scale, scale, sum);
    }
  }

  // Adds one block's products to sums of shape [Rows][kPanelVectors].
  template <int Rows, class Block>
  static INLINE void add_block(const Block& block, const Input* inputs, Floats* sums) {
    constexpr int vectors = tile_vectors(Rows), quads = kGroup / 4 / kSpans;
    UNROLL for (int first = 0; first < kPanelVectors; first += vectors) {
      Floats first_spans[Rows][vectors];
      if constexpr (kSpans == 2 && Rows > 3) keep_in_memory(first_spans);
      UNROLL for (int span = 0; span < kSpans; ++span) {
        Words dots[Rows][vectors];
        UNROLL for (int quad = span * quads; quad < (span + 1) * quads; ++quad) {
          block.prefetch_part(first / vectors * 8 + quad, kPanelVectors / vectors * 8);
          Words weights[vectors];
          UNROLL for (int c = 0; c < vectors; ++c) {
            weights[c] = block.quad(quad, first + c);
            pin(weights[c]);
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Words input = broadcast(inputs[r].values + 4 * quad);
            const Words start = kCentre ? broadcast(&inputs[r].spans[span].start) : Words{};
            UNROLL for (int c = 0; c < vectors; ++c) {
              dots[r][c] = Dot::add(quad % quads ? dots[r][c] : start, weights[c], input);
              pin(dots[r][c]);
            }
          }
          if constexpr ((Rows + 2) * vectors + 3 > kRegisters) forget_loads();
        }
        Floats scales[vectors], offsets[vectors];
        UNROLL for (int c = 0; c < vectors; ++c) {
          scales[c] = block.scale(span, first + c);
          offsets[c] = kOffset ? block.offset(span, first + c) : Floats{};
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats input_scale = splat(inputs[r].spans[span].scale), total = splat(inputs[r].spans[span].total);
          UNROLL for (int c = 0; c < vectors; ++c) {
            const Floats dot = to_floats((Ints)Dot::widen(dots[r][c]));
            add_span(span, dot, input_scale, total, scales[c], offsets[c], first_spans[r][c],
                     sums[r * kPanelVectors + first + c]);
          }
        }
        forget_loads();
      }
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void run_few_rows(const Tile& tile, const Input* inputs, Floats* sums) {
    Packed block(tile);
    for (int group = 0; group < tile.groups; ++group, inputs += Rows) {
      block.seek(tile, group);
      add_block<Rows>(block, inputs, sums);
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void add_unpacked(const Unpacked& block, const Input* inputs, Floats* sums) {
    UNROLL for (size_t line = 0; line < Rows * sizeof(Input); line += 64) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(inputs) + 768 + line);
    }
    if constexpr (SmallTiles::can_have(Rows)) add_block<Rows>(block, inputs, sums);
  }

  static void run_many_rows(const Tile& tile, const Input* inputs, Floats* sums) {
    const SmallTiles row_tiles(tile.rows);
    Packed packed(tile);
    for (int group = 0; group < tile.groups; ++group, inputs += tile.rows) {
      packed.seek(tile, group);
      const Unpacked block(packed);
      row_tiles.for_each(
          [&]<int Rows>(int row, int) { add_unpacked<Rows>(block, inputs + row, sums + row * kPanelVectors); });
    }
  }

  static void run(const Tile& tile) {
    Floats sums[kTileRows * kPanelVectors];
    __builtin_memset(sums, 0, tile.rows * kPanel * sizeof(float));
    const auto* inputs = reinterpret_cast<const Input*>(tile.inputs);
    if (tile.rows > kFewRows) {
      run_many_rows(tile, inputs, sums);
    } else {
      with_rows<kFewRows>(tile.rows, [&]<int Rows> { run_few_rows<Rows>(tile, inputs, sums); });
    }
    store_tile(tile, sums, kPanelVectors);
  }
};
