// Scalar conversions of 16-bit floats. Static, so that each instruction set gets its own copy.
#pragma once

#include <cstdint>

namespace drafttree {

constexpr float kHalfMax = 65504.0f;

static inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static inline uint32_t to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

static inline float from_bfloat(uint16_t value) { return from_bits(uint32_t{value} << 16); }

static inline float from_half(uint16_t value) {
  const uint32_t sign = uint32_t(value & 0x8000) << 16, magnitude = value & 0x7fff;
  if (magnitude >= 0x7c00) return from_bits(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return from_bits(sign | to_bits(float(magnitude) * 0x1p-24f));
  return from_bits(sign | ((magnitude << 13) + (112u << 23)));
}

// Rounds to nearest even, and saturates rather than overflowing.
static inline uint16_t to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000, magnitude = to_bits(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return uint16_t(sign | 0x7e00);
  if (magnitude >= to_bits(kHalfMax)) return uint16_t(sign | 0x7bff);
  // Beside 0.5, a float's last bit is worth 2^-24: the step of subnormal halves.
  if (magnitude < 113u << 23) return uint16_t(sign | (to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f)));
  return uint16_t(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

}  // namespace drafttree
