// Vector types and the operations that every instruction set shares, on the compiler's vector extensions.
//
// A set's own header defines kLanes and then includes this one. It adds:
//   kRegisters, kRegisterRows              its vector registers, and the most rows in a register tile
//   fma, any, load_shorts, load_half...    the primitives that C++ operators express badly or not at all
//   look_up, zip_low, zip_high             a byte shuffle and byte interleaves, each within every 16 bytes
//   Dot                                    sums of byte products, four to a lane
//     kNarrow                              a lane holds two 16-bit sums, which `widen` adds into one of 32 bits
//     kSigned                              weights are signed bytes; inputs always are
#pragma once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

#define INLINE inline __attribute__((always_inline))
#if defined(DRAFTTREE_PORTABLE) || defined(DRAFTTREE_EMULATE) || defined(__SANITIZE_ADDRESS__)
#define UNROLL  // Unrolled, these kernels take minutes to compile.
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

template <class T>
INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Subtracting zero keeps the sign of zero, so the compiler reduces this to a broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat(uint32_t value) { return value + Words{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats magnitude(Floats a) { return (Floats)((Words)a & 0x7fffffffu); }

// To nearest even, for magnitudes under 2^22.
INLINE Ints round_to_ints(Floats values) { return (Ints)((Words)(values + 0x1.8p23f) - 0x4b400000u); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class V>
INLINE V exchange(V values) {
  V result;
  UNROLL for (int i = 0; i < kLanes; ++i)
    result[i] = values[i ^ Distance];
  return result;
}

// Combines all lanes pairwise, in a fixed order.
template <int Distance = kLanes / 2, class V, class Combine>
INLINE auto reduce(V values, Combine combine) {
  values = combine(values, exchange<Distance>(values));
  if constexpr (Distance == 1) {
    return values[0];
  } else {
    return reduce<Distance / 2>(values, combine);
  }
}

template <class V>
INLINE auto sum_lanes(V values) {
  return reduce(values, [](V a, V b) { return a + b; });
}

INLINE float max_lane(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return larger(a, b); });
}
