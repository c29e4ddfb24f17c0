// A column block: one group of 32 weights of one output column, arranged for the kernels.
//
//   F32, BF16  the values in order, one or two to a unit
//   F16        the values in order, one to a field
//   quantized  its levels or codes in units, as `levels.h` says
// A quantized format's fields are its 16-bit scale and offset. Where scales are smaller, one field holds two bytes.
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
  uint16_t superblock[1 + kSuperblockGroups / 2];  // The fields of the superblock that it lies in: see `Traits`.
};

template <class T>
T read_at(const std::byte* source, size_t index = 0) {
  T value;
  std::memcpy(&value, source + index * sizeof(T), sizeof(T));
  return value;
}

// Packs a group's levels. `read(quad)` gives them at the bottom of each byte. Other bits are ignored.
template <int Bits, class Read>
void set_quads(ColumnBlock& column_block, Read read) {
  uint32_t quads[8];
#pragma GCC unroll 8
  for (int quad = 0; quad < 8; ++quad) quads[quad] = read(quad) & ((1u << Bits) - 1) * kEachByte;
#pragma GCC unroll 8
  for (int unit = 0; unit < Bits; ++unit) column_block.units[unit] = pack_unit<Bits>(quads, unit);
}

// The same, for levels that a file holds in two parts: their `LowBits` low bits, and the rest.
template <int Bits, int LowBits = 4, class Low, class High>
void set_quads(ColumnBlock& column_block, Low low, High high) {
  set_quads<Bits>(column_block, [&](int quad) {
    return (low(quad) & ((1u << LowBits) - 1) * kEachByte) | (high(quad) & (255u >> LowBits) * kEachByte) << LowBits;
  });
}

// A field of two signed bytes.
inline uint16_t byte_pair(int first, int second) { return uint16_t((first & 255) | (second & 255) << 8); }

// Fills in a KScale superblock. `scale(group)` is a signed byte.
template <class Scale>
void set_superblock(ColumnBlock& column_block, uint16_t d, Scale scale) {
  column_block.superblock[0] = d;
  for (int group = 0; group < kSuperblockGroups; group += 2) {
    column_block.superblock[1 + group / 2] = byte_pair(scale(group), scale(group + 1));
  }
}

// Moves bit i of a nibble to the bottom of byte i.
inline uint32_t spread_bits(uint32_t bits) { return (bits & 15) * 0x00204081u & kEachByte; }

// An unsigned E4M3 number, halved to make up for `kFp4`.
inline float from_fp8_scale(int bits) { return from_half(uint16_t(bits << 7)) * 128; }

struct ScaleOffset {
  float scale, offset;
};

// What turns the levels of a group's first or second 16 weights into values.
template <Format F>
ScaleOffset scale_of(const ColumnBlock& column_block, int group, int half) {
  constexpr Scaling scaling = Traits<F>::kScaling;
  const auto& [units, fields, superblock] = column_block;
  const auto byte = [](uint16_t field, int index) { return field >> 8 * index & 255; };
  if constexpr (scaling == Scaling::PowerOfTwo) {
    return {from_bfloat(fields[0]), 0};
  } else if constexpr (scaling == Scaling::Fp8Scale16) {
    return {from_fp8_scale(byte(fields[0], half)), 0};
  } else if constexpr (!Traits<F>::kHasSuperblock) {
    return {from_half(fields[0]), scaling == Scaling::Affine ? from_half(fields[1]) : 0};
  } else if constexpr (Traits<F>::kHasMin) {
    const int scale = scaling == Scaling::KScaleMin ? byte(fields[0], 0) : byte(fields[0], half) & 15;
    const int min = scaling == Scaling::KScaleMin ? byte(fields[0], 1) : byte(fields[0], half) >> 4;
    return {from_half(superblock[0]) * float(scale), -from_half(superblock[1]) * float(min)};
  } else {
    const int scale = scaling == Scaling::KScale16 ? byte(fields[0], half)
                                                   : byte(superblock[1 + group % kSuperblockGroups / 2], group % 2);
    return {from_half(superblock[0]) * float(int8_t(scale)), 0};
  }
}

// Dequantizes the column block of a group, times `factor`. Value i goes to values[i * stride].
template <Format F>
void decode_column_block(const ColumnBlock& column_block, int group, float factor, float* values, int stride = 1) {
  using T = Traits<F>;
  if constexpr (T::kScaling == Scaling::None) {
    for (int i = 0; i < kGroup; ++i) {
      const float value = F == Format::F32   ? from_bits(column_block.units[i])
                          : F == Format::F16 ? from_half(column_block.halves[i])
                                             : from_bfloat(uint16_t(column_block.units[i / 2] >> i % 2 * 16));
      values[i * stride] = value * factor;
    }
  } else {
    constexpr const CodeTable& table = kFormatInfo[int(F)].table;
    for (int quad = 0; quad < 8; ++quad) {
      const auto [scale, offset] = scale_of<F>(column_block, group, quad / 4);
      const uint32_t levels = unpack_quad<T::kBits>([&](int unit) { return column_block.units[unit]; }, quad);
      for (int i = 0; i < 4; ++i) {
        const int bits = int(levels >> 8 * i & 255);
        const int integer = T::kHasTable ? table.values[bits] : T::kHasOffset ? bits : bits - T::kMiddle;
        values[(4 * quad + i) * stride] = (scale * float(integer) + offset) * (factor * table.unit);
      }
    }
  }
}

}  // namespace drafttree
