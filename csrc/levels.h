// How a group's 32 quantized weights are packed into 32-bit units, for one column or for a vector of columns.
//
// A level is a quantized weight as an unsigned integer. A quad is four consecutive levels, a byte each: what one lane
// of a dot product takes. The packing makes quads cheap to get back.
//
//   8 bits  unit q is quad q
//   4 bits  unit u holds quad 2u in its low nibbles, and quad 2u + 1 in its high ones
//   5 bits  the low four bits likewise; bit q of each byte of unit 4 is the fifth bit of quad q
//   6 bits  three units hold four quads: one each in their low six bits, and the last in their top two
//
// The functions are static, so that each instruction set gets its own copy.
#pragma once

#include <cstdint>

namespace drafttree {

constexpr uint32_t kEachByte = 0x01010101;

template <int Bits, class Word>
[[gnu::always_inline]] static inline Word pack_unit(const Word (&quads)[8], int unit) {
  if constexpr (Bits == 8) return quads[unit];
  if constexpr (Bits == 6) {
    const Word* four = quads + unit / 3 * 4;
    return four[unit % 3] | (four[3] >> unit % 3 * 2 & 3 * kEachByte) << 6;
  }
  if (unit < 4) return (quads[2 * unit] & 15 * kEachByte) | (quads[2 * unit + 1] & 15 * kEachByte) << 4;
  Word fifths{};
  for (int quad = 0; quad < 8; ++quad) fifths |= (quads[quad] >> 4 & kEachByte) << quad;
  return fifths;
}

// `unit(index)` loads a unit.
template <int Bits, class Unit>
[[gnu::always_inline]] static inline auto unpack_quad(const Unit& unit, int quad) {
  if constexpr (Bits == 8) {
    return unit(quad);
  } else if constexpr (Bits == 6) {
    const int first = quad / 4 * 3;
    if (quad % 4 < 3) return unit(first + quad % 4) & 63 * kEachByte;
    return (unit(first) >> 6 & 3 * kEachByte) | (unit(first + 1) >> 4 & 12 * kEachByte) |
           (unit(first + 2) >> 2 & 48 * kEachByte);
  } else {
    const auto low = unit(quad / 2) >> quad % 2 * 4 & 15 * kEachByte;
    if constexpr (Bits == 4) return low;
    return low | ((quad < 4 ? unit(4) << (4 - quad) : unit(4) >> (quad - 4)) & 16 * kEachByte);
  }
}

}  // namespace drafttree
