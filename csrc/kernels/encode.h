// Turns a row of activations into the form that a matmul reads.
#pragma once

// Each encoding has a `Group`, and fills one from kGroup values.
struct AsFloats {
  using Group = float[kGroup];
  static INLINE void fill(const float* values, Group& out) { __builtin_memcpy(out, values, sizeof out); }
};

struct AsBFloats {
  using Group = uint16_t[kGroup];
  static INLINE void fill(const float* values, Group& out) {
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Words bits = load<Words>(values + i);
      store(out + i, __builtin_convertvector((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, Halves));
    }
  }
};

// A narrow dot product keeps two 16-bit sums: one for inputs 0 and 1 of every quad, and one for inputs 2 and 3.
// This adds up the lanes in the same way. Lane 0 ends with the first total, and lane 2 with the second.
template <int Distance = kLanes / 2, class V>
INLINE V sum_by_half(V values) {
  if constexpr (Distance < 4) {
    return values + exchange<1>(values);
  } else {
    return sum_by_half<Distance / 2>(values + exchange<Distance>(values));
  }
}

// Quantizes activations to signed bytes, with a scale for each of `Spans` equal parts of the group.
//
// Without VNNI, x86 sums products in 16 bits (Dot::kNarrow). A sum may wrap on the way, but a pair of products must not
// saturate, and the final sum must fit. Weights of under eight bits ensure that. For eight-bit weights (Centre == 128)
// the scale is widened until it holds: two neighbouring levels sum to at most 128, and the magnitudes that feed one sum
// to at most 255. A scale for every 16 values wins back the precision that this costs.
template <int Spans, int Centre, int Factor>
struct AsBytes {
  static constexpr int kSize = kGroup / Spans;
  struct Group {
    int8_t values[kGroup];
    struct {
      float scale;
      float total;     // Factor * the sum of the quantized values.
      uint32_t start;  // -Centre * the sum of the levels. Starting a dot product here takes Centre from each weight.
    } spans[Spans];
  };

  // The magnitude that becomes level 127 in one span.
  static INLINE float find_peak(const float* values) {
    Floats peaks{}, masses{};
    UNROLL for (int i = 0; i < kSize; i += kLanes) {
      const Floats value = load<Floats>(values + i);
      peaks = larger(peaks, magnitude(value));
      if constexpr (Dot::kNarrow && Centre == 128) {
        peaks = larger(peaks, magnitude(value + exchange<1>(value)));
        masses += magnitude(value);
      }
    }
    // 251 is 255 less 4: rounding adds up to a half to each of eight magnitudes.
    if constexpr (Dot::kNarrow && Centre == 128) peaks = larger(peaks, sum_by_half(masses) * (127.0f / 251));
    return max_lane(peaks);
  }

  static INLINE void fill(const float* values, Group& out) {
    int32_t levels[kGroup];
    UNROLL for (int span = 0; span < Spans; ++span) {
      const float peak = find_peak(values + span * kSize), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
      Words sums{};
      UNROLL for (int i = span * kSize; i < (span + 1) * kSize; i += kLanes) {
        const Ints level = round_to_ints(load<Floats>(values + i) * inverse);
        store(levels + i, level);
        sums += (Words)level;
      }
      sums = sum_by_half(sums);
      const uint32_t low = sums[0], high = sums[2], minus = uint32_t(-Centre);
      const float scale = peak * (1.0f / 127);
      out.spans[span] = {scale, scale * float(int32_t(low + high)) * Factor,
                         Dot::kNarrow ? (minus * low & 0xffff) | minus * high << 16 : minus * (low + high)};
    }
    for (int i = 0; i < kGroup; ++i) out.values[i] = int8_t(levels[i]);
  }
};

template <class Encoding>
void encode(const float* row, int groups, std::byte* out, size_t group_stride) {
  for (int group = 0; group < groups; ++group, row += kGroup, out += group_stride) {
    Encoding::fill(row, *reinterpret_cast<typename Encoding::Group*>(out));
  }
}
