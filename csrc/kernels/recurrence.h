// Mamba-2's kernels. Trees, plain decoding and replay all take the same steps, so they round alike.
#pragma once

void convolve(const float* const* window, const float* weights, const float* bias, int taps, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats sum = load<Floats>(bias + i);
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load<Floats>(window[tap] + i), load<Floats>(weights + tap * size + i), sum);
    }
    store(out + i, silu(sum));
  }
}

void gate(const float* gates, int size, float* values) {
  for (int i = 0; i < size; i += kLanes) store(values + i, load<Floats>(values + i) * silu(load<Floats>(gates + i)));
}

constexpr int kSliceVectors = kSlice / kLanes;

template <bool Reads>
INLINE void recur_row(const Recurrence& job, int n, const Floats* inputs, Floats* sums) {
  UNROLL for (int c = 0; c < kSliceVectors; ++c) {
    const int at = n * kSlice + c * kLanes;
    const Floats state = fma(inputs[c], splat(job.writes[n]), load<Floats>(job.from + at) * job.decay);
    store(job.to + at, state);
    if constexpr (Reads) sums[c] = fma(state, splat(job.reads[n]), sums[c]);
  }
}

template <bool Reads>
void recur_slice(const Recurrence job) {
  Floats inputs[kSliceVectors], even[kSliceVectors] = {}, odd[kSliceVectors] = {};
  UNROLL for (int c = 0; c < kSliceVectors; ++c)
    inputs[c] = load<Floats>(job.inputs + c * kLanes);
  int n = 0;
  for (; n + 1 < job.size; n += 2) {
    recur_row<Reads>(job, n, inputs, even);
    recur_row<Reads>(job, n + 1, inputs, odd);
  }
  if (n < job.size) recur_row<Reads>(job, n, inputs, even);
  if constexpr (Reads) {
    UNROLL for (int c = 0; c < kSliceVectors; ++c)
      store(job.out + c * kLanes, even[c] + odd[c]);
  }
}

void recur(const Recurrence& job) { job.reads ? recur_slice<true>(job) : recur_slice<false>(job); }
