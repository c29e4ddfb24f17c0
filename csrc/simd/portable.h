// Primitives in plain C++: the reference, and the fallback on any processor.
#pragma once

constexpr int kLanes = 4, kRegisters = 8, kRegisterRows = 2;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Words broadcast(const void* source) { return splat(load<uint32_t>(source)); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE Words load_shorts(const void* source) { return __builtin_convertvector(load<Halves>(source), Words); }
INLINE Ints load_bytes(const void* source) { return __builtin_convertvector(load<LaneBytes>(source), Ints); }

using Bytes = uint8_t __attribute__((vector_size(16)));

[[gnu::noinline]] Words look_up(Words table, Words codes) {
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = Bytes(table)[Bytes(codes)[i]];
  return (Words)found;
}

INLINE Words zip(Words a, Words b, int first) {
  Bytes zipped;
  for (int i = 0; i < 16; ++i) zipped[i] = Bytes(i % 2 ? b : a)[first + i / 2];
  return (Words)zipped;
}
INLINE Words zip_low(Words a, Words b) { return zip(a, b, 0); }
INLINE Words zip_high(Words a, Words b) { return zip(a, b, 8); }

INLINE Floats load_half(const void* source) {
  const Words bits = load_shorts(source), size = bits & 0x7fffu;
  const Words normal = (size << 13) + (112u << 23), tiny = (Words)(to_floats((Ints)size) * 0x1p-24f);
  const Words value = size < 0x400u ? tiny : size < 0x7c00u ? normal : normal | 0x7f800000u;
  return (Floats)(value | (bits & 0x8000u) << 16);
}

INLINE void store_half(uint16_t* target, Floats values) {
  for (int i = 0; i < kLanes; ++i) target[i] = to_half(values[i]);
}

struct Dot {
  static constexpr bool kNarrow = false, kSigned = false;
  static INLINE Words add(Words sums, Words weights, Words inputs) {
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
      sums += (weights >> shift & 255u) * (Words)((Ints)(inputs << (24 - shift)) >> 24);
    }
    return sums;
  }
  static INLINE Words widen(Words sums) { return sums; }
};
