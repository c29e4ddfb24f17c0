// Primitives for 64-bit Arm, optionally with the dot-product extension: 32 registers of 4 lanes.
#pragma once

constexpr int kLanes = 4, kRegisters = 32, kRegisterRows = 6;
#include "vector.h"

#define DRAFTTREE_VECTOR_REGISTER "w"

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Words broadcast(const void* source) { return splat(load<uint32_t>(source)); }
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE Words load_shorts(const void* source) { return (Words)vmovl_u16(load<uint16x4_t>(source)); }
INLINE Floats load_half(const void* source) { return (Floats)vcvt_f32_f16(load<float16x4_t>(source)); }
INLINE void store_half(uint16_t* target, Floats values) { store(target, vcvt_f16_f32((float32x4_t)values)); }
INLINE Ints load_bytes(const void* source) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(source)))));
}
INLINE Words look_up(Words table, Words codes) { return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
INLINE Words zip_low(Words a, Words b) { return (Words)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE Words zip_high(Words a, Words b) { return (Words)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }

// Arm multiplies signed bytes by signed bytes.
struct Dot {
  static constexpr bool kNarrow = false, kSigned = true;
  static INLINE Words add(Words sums, Words weights, Words inputs) {
    const auto w = (int8x16_t)weights, x = (int8x16_t)inputs;
#ifdef __ARM_FEATURE_DOTPROD
    return (Words)vdotq_s32((int32x4_t)sums, w, x);
#else
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
    return (Words)vpadalq_s16((int32x4_t)sums, pairs);
#endif
  }
  static INLINE Words widen(Words sums) { return sums; }
};
