// How a group's 32 quantized weights are packed into 32-bit units, for one column or for a vector of columns.
//
// A level is a quantized weight as an unsigned integer. A quad is four consecutive levels, a byte each: what one lane
// of a dot product takes. The packing makes quads cheap to get back.
//
//   8 bits  unit q is quad q
//   2 bits  unit u holds quads 4u to 4u + 3, from its low bits up
//   3 bits  unit u holds quads 2u and 2u + 1 in its low six bits; the top two hold the parts of quads 6 and 7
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
  if constexpr (Bits == 2) {
    const Word* four = quads + 4 * unit;
    return four[0] | four[1] << 2 | four[2] << 4 | four[3] << 6;
  }
  if constexpr (Bits == 3) {
    const Word top =
        unit < 2 ? quads[6 + unit] & 3 * kEachByte : (quads[6] >> 2 & kEachByte) | (quads[7] >> 1 & 2 * kEachByte);
    return quads[2 * unit] | quads[2 * unit + 1] << 3 | top << 6;
  }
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
  } else if constexpr (Bits == 2) {
    return unit(quad / 4) >> quad % 4 * 2 & 3 * kEachByte;
  } else if constexpr (Bits == 3) {
    if (quad < 6) return unit(quad / 2) >> quad % 2 * 3 & 7 * kEachByte;
    return (unit(quad - 6) >> 6 & 3 * kEachByte) | (unit(2) >> (quad - 2) & 4 * kEachByte);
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
