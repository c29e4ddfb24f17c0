// Turns a row of activations into the form that a matmul reads.
#pragma once

INLINE void encode_bfloats(const float* values, std::byte* out) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Words bits = load<Words>(values + i);
    store(out + 2 * i, __builtin_convertvector((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, Halves));
  }
}

// With `Paired`, two neighbours times two unsigned 8-bit weights cannot saturate a 16-bit sum: each is at most 127,
// and their sum at most 128 after rounding. That costs under half a bit, and saves moving signs in the inner loop.
template <bool Paired>
INLINE void encode_bytes(const float* values, ByteGroup* out) {
  Floats peaks{};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Floats value = load<Floats>(values + i);
    peaks = larger(peaks, magnitude(value));
    if constexpr (Paired) peaks = larger(peaks, magnitude(value + exchange<1>(value)));
  }
  const float peak = max_lane(peaks), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
  int32_t levels[kGroup];
  Words sums{};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Ints level = round_to_ints(load<Floats>(values + i) * inverse);
    store(levels + i, level);
    sums += (Words)level;
  }
  for (int i = 0; i < kGroup; ++i) out->values[i] = int8_t(levels[i]);
  out->scale = peak / 127.0f;
  out->total = out->scale * float(int32_t(sum_lanes(sums)));
}

void encode(Encoding encoding, const float* row, int groups, std::byte* out, size_t group_stride) {
  for (int group = 0; group < groups; ++group, row += kGroup, out += group_stride) {
    switch (encoding) {
      case Encoding::F32: __builtin_memcpy(out, row, kGroup * sizeof(float)); break;
      case Encoding::BF16: encode_bfloats(row, out); break;
      case Encoding::Bytes: encode_bytes<false>(row, reinterpret_cast<ByteGroup*>(out)); break;
      case Encoding::PairedBytes: encode_bytes<true>(row, reinterpret_cast<ByteGroup*>(out)); break;
    }
  }
}
