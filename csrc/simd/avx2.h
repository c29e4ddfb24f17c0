// Primitives for AVX2 with FMA and F16C, optionally with AVX-VNNI: 16 registers of 8 lanes.
#pragma once

constexpr int kLanes = 8, kRegisters = 16, kRegisterRows = 6;
#include "vector.h"

#define DRAFTTREE_VECTOR_REGISTER "x"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
// Broadcasts four bytes. Loaded as a float, because Zen does that in the load unit and leaves the vector units free.
INLINE Words broadcast(const void* source) { return (Words)_mm256_set1_ps(load<float>(source)); }
INLINE Words load_shorts(const void* source) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(source)); }
INLINE Floats load_half(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
INLINE void store_half(uint16_t* target, Floats values) { store(target, _mm256_cvtps_ph(values, 0)); }
INLINE Ints load_bytes(const void* source) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)source));
}
INLINE Words look_up(Words table, Words codes) { return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }
INLINE Words zip_low(Words a, Words b) { return (Words)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
INLINE Words zip_high(Words a, Words b) { return (Words)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }

#ifdef DRAFTTREE_VNNI
struct Dot {
  static constexpr bool kNarrow = false, kSigned = false;
  static INLINE Words add(Words sums, Words weights, Words inputs) {
    return (Words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
  }
  static INLINE Words widen(Words sums) { return sums; }
};
#else
// Products arrive as two 16-bit sums per lane, which must be widened before they overflow.
struct Dot {
  static constexpr bool kNarrow = true, kSigned = false;
  static INLINE Words add(Words sums, Words weights, Words inputs) {
    return (Words)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
  }
  static INLINE Words widen(Words sums) { return (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
};
#endif
