// Reads GGML's block formats into column blocks.
#pragma once

#include "grid_blocks.h"

namespace drafttree {

// The usual order of 32 nibbles in 16 bytes: the low ones come first.
inline uint32_t nibble_quad(const std::byte* bytes, int quad) {
  return read_at<uint32_t>(bytes, quad % 4) >> quad / 4 * 4;
}

// Q4_0 to Q8_0, and IQ4_NL. A file's block is [scale][offset, if any][high bits, if any][levels].
template <class T>
void read_plain_block(const std::byte* block, ColumnBlock& column_block) {
  std::memcpy(column_block.halves, block, 2 * T::kHalves);
  const std::byte* levels = block + 2 * T::kHalves + 4 * (T::kBits % 4);
  const auto low = [&](int quad) { return nibble_quad(levels, quad); };
  if constexpr (T::kBits == 8) {
    for (int quad = 0; quad < 8; ++quad) column_block.units[quad] = read_at<uint32_t>(levels, quad) ^ 128 * kEachByte;
  } else if constexpr (T::kBits == 4) {
    set_quads<4>(column_block, low);
  } else if constexpr (T::kBits == 5) {
    const auto fifths = read_at<uint32_t>(levels - 4);
    set_quads<5>(column_block, low, [&](int quad) { return spread_bits(fifths >> 4 * quad); });
  } else {
    set_quads<6>(column_block, low, [&](int quad) {
      return read_at<uint32_t>(levels - 8, quad % 2) >> (quad % 4 / 2 * 4 + quad / 4 * 2);
    });
  }
}

// Q4_K and Q5_K. A superblock is [d][dmin][12 bytes of 6-bit scales and mins][fifth bits, if any][levels].
// Each 32 bytes of levels hold two groups, and the 32 bytes of fifth bits hold all eight.
template <class T>
void read_k_scale_min_block(const std::byte* block, int group, ColumnBlock& column_block) {
  std::memcpy(column_block.superblock, block, 4);
  // `which` is 0 for the scale and 1 for the min, as in GGML's get_scale_min_k4.
  const auto six_bits = [&](int which) {
    const int first = int(block[4 + 4 * which + group % 4]);
    return group < 4 ? first & 63 : first >> 6 << 4 | (int(block[12 + group % 4]) >> 4 * which & 15);
  };
  column_block.halves[0] = uint16_t(six_bits(0) | six_bits(1) << 8);
  const std::byte *fifths = block + 16, *levels = fifths + (T::kBits == 5 ? 32 : 0) + group / 2 * 32;
  set_quads<T::kBits>(
      column_block, [&](int quad) { return read_at<uint32_t>(levels, quad) >> group % 2 * 4; },
      [&](int quad) { return read_at<uint32_t>(fifths, quad) >> group; });
}

// Q6_K. A superblock is [128 bytes of low nibbles][64 bytes of high bits][16 scales][d].
// The first half of each part holds groups 0 to 3.
inline void read_q6_k_block(const std::byte* block, int group, ColumnBlock& column_block) {
  column_block.superblock[0] = read_at<uint16_t>(block + 208);
  column_block.halves[0] = read_at<uint16_t>(block + 192, group);
  const std::byte *low = block + group / 4 * 64 + group % 2 * 32, *high = block + 128 + group / 4 * 32;
  set_quads<6>(
      column_block, [&](int quad) { return read_at<uint32_t>(low, quad) >> group % 4 / 2 * 4; },
      [&](int quad) { return read_at<uint32_t>(high, quad) >> group % 4 * 2; });
}

// The low two bits of Q2_K and Q3_K, in 64 bytes. Each 32 of those hold four groups.
inline uint32_t two_bit_quad(const std::byte* bytes, int group, int quad) {
  return read_at<uint32_t>(bytes + group / 4 * 32, quad) >> group % 4 * 2;
}

// Q2_K. A superblock is [16 x (4 bits of scale, 4 of min)][levels][d][dmin].
inline void read_q2_k_block(const std::byte* block, int group, ColumnBlock& column_block) {
  std::memcpy(column_block.superblock, block + 80, 4);
  column_block.halves[0] = read_at<uint16_t>(block, group);
  set_quads<2>(column_block, [&](int quad) { return two_bit_quad(block + 16, group, quad); });
}

// Q3_K. A superblock is [32 bytes of third bits][low bits][the low nibbles of 16 scales][their top two bits][d].
inline void read_q3_k_block(const std::byte* block, int group, ColumnBlock& column_block) {
  const auto scale = [&](int i) {
    return ((int(block[96 + i % 8]) >> i / 8 * 4 & 15) | (int(block[104 + i % 4]) >> i / 4 * 2 & 3) << 4) - 32;
  };
  column_block.superblock[0] = read_at<uint16_t>(block + 108);
  column_block.halves[0] = byte_pair(scale(2 * group), scale(2 * group + 1));
  set_quads<3, 2>(
      column_block, [&](int quad) { return two_bit_quad(block + 32, group, quad); },
      [&](int quad) { return read_at<uint32_t>(block, quad) >> group; });
}

// IQ4_XS. A superblock is [d][the top two bits of 8 scales][their low nibbles][16 bytes of codes for each group].
inline void read_iq4_xs_block(const std::byte* block, int group, ColumnBlock& column_block) {
  set_superblock(column_block, read_at<uint16_t>(block), [&](int i) {
    return ((int(block[4 + i / 2]) >> i % 2 * 4 & 15) | (read_at<uint16_t>(block + 2) >> 2 * i & 3) << 4) - 32;
  });
  set_quads<4>(column_block, [&](int quad) { return nibble_quad(block + 8 + 16 * group, quad); });
}

// MXFP4. A block is [e][codes]. Its scale is 2^(e - 128), which is subnormal for an e under 2.
inline void read_mxfp4_block(const std::byte* block, ColumnBlock& column_block) {
  const int exponent = int(block[0]);
  column_block.halves[0] = uint16_t(exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7);
  set_quads<4>(column_block, [&](int quad) { return nibble_quad(block + 1, quad); });
}

// NVFP4. A block is [4 scales][4 x 8 bytes of codes, the low nibbles first]. The scale 127, a NaN, counts as zero.
inline void read_nvfp4_block(const std::byte* block, int group, ColumnBlock& column_block) {
  const auto scale = [&](int half) {
    return int(block[2 * group + half]) == 127 ? 0 : int(block[2 * group + half]) & 127;
  };
  column_block.halves[0] = byte_pair(scale(0), scale(1));
  set_quads<4>(column_block, [&](int quad) {
    return read_at<uint32_t>(block + 4 + 16 * group + quad / 4 * 8, quad % 2) >> quad % 4 / 2 * 4;
  });
}

// Reads one group of a file's row. Only a row of floats can end inside a group, and is then padded with zeros.
// `grid` is a grid format's codebook.
template <Format F>
void read_column_block(const std::byte* row, size_t row_bytes, int group, const std::byte* grid,
                       ColumnBlock& column_block) {
  using T = Traits<F>;
  if constexpr (T::kScaling == Scaling::None) {
    constexpr size_t size = T::kColumnBlockBytes;
    void* target = F == Format::F16 ? static_cast<void*>(column_block.halves) : column_block.units;
    if (const size_t left = row_bytes - group * size; left < size) {
      std::memcpy(std::memset(target, 0, size), row + group * size, left);
    } else {
      std::memcpy(target, row + group * size, size);
    }
  } else {
    constexpr const FormatInfo& info = kFormatInfo[int(F)];
    constexpr int groups = info.stored_values / kGroup;
    const std::byte* block = row + size_t(group / groups) * info.stored_bytes;
    group %= groups;
    if constexpr (info.grid_bytes > 0) {
      read_grid_block<F>(block, group, grid, column_block);
    } else if constexpr (F == Format::Q2_K) {
      read_q2_k_block(block, group, column_block);
    } else if constexpr (F == Format::Q3_K) {
      read_q3_k_block(block, group, column_block);
    } else if constexpr (F == Format::Q4_K || F == Format::Q5_K) {
      read_k_scale_min_block<T>(block, group, column_block);
    } else if constexpr (F == Format::Q6_K) {
      read_q6_k_block(block, group, column_block);
    } else if constexpr (F == Format::IQ4_XS) {
      read_iq4_xs_block(block, group, column_block);
    } else if constexpr (F == Format::MXFP4) {
      read_mxfp4_block(block, column_block);
    } else if constexpr (F == Format::NVFP4) {
      read_nvfp4_block(block, group, column_block);
    } else {
      read_plain_block<T>(block, column_block);
    }
  }
}

}  // namespace drafttree
