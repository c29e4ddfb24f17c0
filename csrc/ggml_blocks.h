// Reads GGML's block formats into column blocks, and decodes those to floats.
//
// A column block is one group of 32 weights of one output column, arranged for the kernels.
//
//   F32, BF16  the values in order, one or two to a unit
//   F16        the values in order, one to a field
//   quantized  its levels in units, as `levels.h` says
// A quantized format's fields are its fp16 scale and offset. A K-quant has one field, with two bytes of scales.
#pragma once

#include <algorithm>
#include <cstring>

#include "half.h"
#include "kernels.h"
#include "levels.h"

namespace drafttree {

struct ColumnBlock {
  uint32_t units[kGroup];
  uint16_t halves[kGroup];
  uint16_t superblock[2];  // A K-quant's d and dmin, in fp16.
};

template <class T>
T read_at(const std::byte* source, size_t index = 0) {
  T value;
  std::memcpy(&value, source + index * sizeof(T), sizeof(T));
  return value;
}

// Packs a group's levels. `low(quad)` gives their low four bits and `high(quad)` the rest, at the bottom of each byte.
// Other bits are ignored.
template <int Bits, class Low, class High>
void set_quads(ColumnBlock& column_block, Low low, High high) {
  uint32_t quads[8];
#pragma GCC unroll 8
  for (int quad = 0; quad < 8; ++quad) {
    quads[quad] = low(quad) & 15 * kEachByte;
    if constexpr (Bits > 4) quads[quad] |= (high(quad) & ((1 << (Bits - 4)) - 1) * kEachByte) << 4;
  }
#pragma GCC unroll 8
  for (int unit = 0; unit < Bits; ++unit) column_block.units[unit] = pack_unit<Bits>(quads, unit);
}

// Q4_0 to Q8_0. A file's block is [scale][offset, if any][high bits, if any][levels].
template <class T>
void read_plain_block(const std::byte* block, ColumnBlock& column_block) {
  std::memcpy(column_block.halves, block, 2 * T::kHalves);
  const std::byte* levels = block + 2 * T::kHalves + 4 * (T::kBits % 4);
  const auto low = [&](int quad) { return read_at<uint32_t>(levels, quad % 4) >> quad / 4 * 4; };
  if constexpr (T::kBits == 8) {
    for (int quad = 0; quad < 8; ++quad) column_block.units[quad] = read_at<uint32_t>(levels, quad) ^ 128 * kEachByte;
  } else if constexpr (T::kBits == 4) {
    set_quads<4>(column_block, low, low);
  } else if constexpr (T::kBits == 5) {
    const auto fifths = read_at<uint32_t>(levels - 4);
    set_quads<5>(column_block, low,
                 [&](int quad) { return (fifths >> 4 * quad & 15) * 0x00204081u; });  // Bit i to byte i.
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
inline void read_k_scale16_block(const std::byte* block, int group, ColumnBlock& column_block) {
  column_block.superblock[0] = read_at<uint16_t>(block + 208);
  column_block.superblock[1] = 0;
  column_block.halves[0] = read_at<uint16_t>(block + 192, group);
  const std::byte *low = block + group / 4 * 64 + group % 2 * 32, *high = block + 128 + group / 4 * 32;
  set_quads<6>(
      column_block, [&](int quad) { return read_at<uint32_t>(low, quad) >> group % 4 / 2 * 4; },
      [&](int quad) { return read_at<uint32_t>(high, quad) >> group % 4 * 2; });
}

// Reads one group of a file's row. Only a row of floats can end inside a group, and is then padded with zeros.
template <Format F>
void read_column_block(const std::byte* row, size_t row_bytes, int group, ColumnBlock& column_block) {
  using T = Traits<F>;
  constexpr size_t stored = kFormatInfo[int(F)].stored_bytes;
  if constexpr (T::kScaling == Scaling::None) {
    constexpr size_t size = T::kColumnBlockBytes;
    void* target = F == Format::F16 ? static_cast<void*>(column_block.halves) : column_block.units;
    if (const size_t left = row_bytes - group * size; left < size) {
      std::memcpy(std::memset(target, 0, size), row + group * size, left);
    } else {
      std::memcpy(target, row + group * size, size);
    }
  } else if constexpr (T::kScaling == Scaling::KScaleMin) {
    read_k_scale_min_block<T>(row + group / kSuperblockGroups * stored, group % kSuperblockGroups, column_block);
  } else if constexpr (T::kScaling == Scaling::KScale16) {
    read_k_scale16_block(row + group / kSuperblockGroups * stored, group % kSuperblockGroups, column_block);
  } else {
    read_plain_block<T>(row + group * stored, column_block);
  }
}

// Dequantizes a column block. Value i goes to values[i * stride].
template <Format F>
void decode_column_block(const ColumnBlock& column_block, float* values, int stride = 1) {
  using T = Traits<F>;
  if constexpr (T::kScaling == Scaling::None) {
    for (int i = 0; i < kGroup; ++i) {
      values[i * stride] = F == Format::F32   ? from_bits(column_block.units[i])
                           : F == Format::F16 ? from_half(column_block.halves[i])
                                              : from_bfloat(uint16_t(column_block.units[i / 2] >> i % 2 * 16));
    }
  } else {
    const int bytes[] = {column_block.halves[0] & 255, column_block.halves[0] >> 8};
    const float first = from_half(T::kHasSuperblock ? column_block.superblock[0] : column_block.halves[0]);
    const float offset = T::kScaling == Scaling::Affine      ? from_half(column_block.halves[1])
                         : T::kScaling == Scaling::KScaleMin ? -from_half(column_block.superblock[1]) * float(bytes[1])
                                                             : 0.0f;
    constexpr int middle = T::kScaling == Scaling::Affine || T::kScaling == Scaling::KScaleMin ? 0 : T::kMiddle;
    for (int quad = 0; quad < 8; ++quad) {
      const float scale =
          T::kHasSuperblock ? first * float(int8_t(bytes[T::kScaling == Scaling::KScale16 ? quad / 4 : 0])) : first;
      const uint32_t levels = unpack_quad<T::kBits>([&](int unit) { return column_block.units[unit]; }, quad);
      for (int i = 0; i < 4; ++i)
        values[(4 * quad + i) * stride] = scale * float(int(levels >> 8 * i & 255) - middle) + offset;
    }
  }
}

}  // namespace drafttree
