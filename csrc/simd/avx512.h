// Primitives for AVX-512 (F, BW, DQ and VL), optionally with VNNI and BF16: 32 registers of 16 lanes.
#pragma once

constexpr int kLanes = 16, kRegisters = 32, kRegisterRows = 12;
#include "vector.h"

#ifndef DRAFTTREE_EMULATE
#define DRAFTTREE_VECTOR_REGISTER "v"
#endif

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE Words broadcast(const void* source) { return splat(load<uint32_t>(source)); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE Words look_up(Words table, Words codes) { return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }
INLINE Words zip_low(Words a, Words b) { return (Words)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
INLINE Words zip_high(Words a, Words b) { return (Words)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }

#ifdef DRAFTTREE_EMULATE  // SIMDe 0.7 lacks these conversions.
INLINE Ints load_bytes(const void* source) { return __builtin_convertvector(load<LaneBytes>(source), Ints); }
INLINE Words load_shorts(const void* source) { return __builtin_convertvector(load<Halves>(source), Words); }
INLINE Floats load_half(const void* source) {
  Floats values;
  for (int i = 0; i < kLanes; ++i) values[i] = from_half(load<uint16_t>(static_cast<const char*>(source) + 2 * i));
  return values;
}
INLINE void store_half(uint16_t* target, Floats values) {
  for (int i = 0; i < kLanes; ++i) target[i] = to_half(values[i]);
}
#else
INLINE Ints load_bytes(const void* source) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(source)); }
INLINE Words load_shorts(const void* source) {
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(source));
}
INLINE Floats load_half(const void* source) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source)); }
INLINE void store_half(uint16_t* target, Floats values) { store(target, _mm512_maskz_cvtps_ph(0xffff, values, 0)); }
#endif

#ifdef DRAFTTREE_BF16
INLINE Floats dot_bfloats(Floats sums, Words weights, Words inputs) {
  return (Floats)_mm512_dpbf16_ps((__m512)sums, (__m512bh)weights, (__m512bh)inputs);
}
#endif

#ifdef DRAFTTREE_VNNI
struct Dot {
  static constexpr bool kNarrow = false, kSigned = false;
  static INLINE Words add(Words sums, Words weights, Words inputs) {
    return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
  }
  static INLINE Words widen(Words sums) { return sums; }
};
#else
struct Dot {
  static constexpr bool kNarrow = true, kSigned = false;
  static INLINE Words add(Words sums, Words weights, Words inputs) {
    return (Words)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
  }
  static INLINE Words widen(Words sums) { return (Words)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
};
#endif
