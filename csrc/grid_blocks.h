// Reads GGML's grid formats, IQ1 to IQ3, into column blocks.
//
// A file holds an index into a codebook, the grid, for every four or eight weights, and their signs apart. Each such
// format has at most 16 distinct values, so it is expanded to 4-bit codes, for the kernels of IQ4_XS.
// A `grid` has a byte for each weight of each entry: its place in the format's alphabet.
#pragma once

#include <bit>

#include "column_block.h"

namespace drafttree {

// Eight signs from seven bits. The last makes their number even.
inline uint32_t even_signs(uint32_t bits) { return (bits & 127) | uint32_t(std::popcount(bits & 127) & 1) << 7; }

// Packs a group from entries of `Size` weights. `signs(i)` has a bit for each of the weights 8i to 8i + 7.
template <int Size, class Index, class Signs>
void set_from_grid(ColumnBlock& column_block, const std::byte* grid, Index index, Signs signs) {
  set_quads<4>(column_block, [&](int quad) {
    const uint32_t places = read_at<uint32_t>(grid + Size * index(4 * quad / Size), quad % (Size / 4));
    return places | spread_bits(signs(quad / 2) >> quad % 2 * 4) << 3;
  });
}

// `block` is the file's superblock, and `group` counts from its start. Every scale is stored as s, and means 2s + 1.
template <Format F>
void read_grid_block(const std::byte* block, int group, const std::byte* grid, ColumnBlock& column_block) {
  const auto byte = [&](int at) { return uint32_t(block[at]); };
  const auto odd = [](uint32_t bits, int mask = 15) { return 2 * int(bits & mask) + 1; };
  const auto set_two_scales = [&](uint16_t d, int first, int second) {
    column_block.superblock[0] = d;
    column_block.halves[0] = byte_pair(first, second);
  };
  const uint16_t d = read_at<uint16_t>(block);

  if constexpr (F == Format::IQ3_S) {  // [d][64 indices][their ninth bits][32 bytes of signs][8 scales]
    set_superblock(column_block, d, [&](int g) { return odd(byte(106 + g / 2) >> g % 2 * 4); });
    set_from_grid<4>(
        column_block, grid, [&](int i) { return byte(2 + 8 * group + i) | (byte(66 + group) >> i & 1) << 8; },
        [&](int i) { return byte(74 + 4 * group + i); });
  } else if constexpr (F == Format::IQ3_XXS) {  // [d][64 indices][for each group: 4 x 7 signs, and a scale]
    set_superblock(column_block, d, [&](int g) { return odd(byte(69 + 4 * g) >> 4); });
    set_from_grid<4>(
        column_block, grid, [&](int i) { return byte(2 + 8 * group + i); },
        [&](int i) { return even_signs(read_at<uint32_t>(block + 66, group) >> 7 * i); });
  } else if constexpr (F == Format::IQ2_S) {  // [d][32 indices][32 bytes of signs][two more bits per index][16 scales]
    set_two_scales(d, odd(byte(74 + group)), odd(byte(74 + group) >> 4));
    set_from_grid<8>(
        column_block, grid, [&](int i) { return byte(2 + 4 * group + i) | (byte(66 + group) >> 2 * i & 3) << 8; },
        [&](int i) { return byte(34 + 4 * group + i); });
  } else if constexpr (F == Format::IQ2_XS) {  // [d][32 x (a 9-bit index, and 7 signs)][16 scales]
    const auto entry = [&](int i) { return uint32_t{read_at<uint16_t>(block + 2, 4 * group + i)}; };
    set_two_scales(d, odd(byte(66 + group)), odd(byte(66 + group) >> 4));
    set_from_grid<8>(
        column_block, grid, [&](int i) { return entry(i) & 511; }, [&](int i) { return even_signs(entry(i) >> 9); });
  } else if constexpr (F == Format::IQ2_XXS) {  // [d][for each group: 4 indices, 4 x 7 signs, and a scale]
    set_superblock(column_block, d, [&](int g) { return odd(byte(9 + 8 * g) >> 4); });
    set_from_grid<8>(
        column_block, grid, [&](int i) { return byte(2 + 8 * group + i); },
        [&](int i) { return even_signs(read_at<uint32_t>(block + 6 + 8 * group) >> 7 * i); });
  } else if constexpr (F == Format::IQ1_S) {  // [d][32 indices][for each group: 4 x 3 more bits, a scale, and a sign]
    const auto field = [&](int g) { return uint32_t{read_at<uint16_t>(block + 34, g)}; };
    set_superblock(column_block, d, [&](int g) { return odd(field(g) >> 12, 7); });
    set_from_grid<8>(
        column_block, grid, [&](int i) { return byte(2 + 4 * group + i) | (field(group) >> 3 * i & 7) << 8; },
        [&](int) { return 255 * (field(group) >> 15); });
  } else {  // IQ1_M: [32 indices][32 x (3 more bits, and a sign)][4 x (four scales, and a quarter of d)]
    const auto nibble = [&](int i) { return byte(32 + 2 * group + i / 2) >> i % 2 * 4 & 15; };
    const auto field = [&](int i) { return uint32_t{read_at<uint16_t>(block + 48, i)}; };
    const uint32_t scales = field(group / 2) >> group % 2 * 6;
    uint32_t joined = 0;
    for (int i = 0; i < 4; ++i) joined |= field(i) >> 12 << 4 * i;
    set_two_scales(uint16_t(joined), odd(scales, 7), odd(scales >> 3, 7));
    set_from_grid<8>(
        column_block, grid, [&](int i) { return byte(4 * group + i) | (nibble(i) & 7) << 8; },
        [&](int i) { return 255 * (nibble(i) >> 3); });
  }
}

}  // namespace drafttree
