// The kernels of recurrent layers. Trees, plain decoding and replay all take the same steps, so they round alike.
#pragma once

void convolve(const float* const* window, const float* weights, const float* bias, int taps, int size,
              Activation activation, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats sum = load<Floats>(bias + i);
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load<Floats>(window[tap] + i), load<Floats>(weights + tap * size + i), sum);
    }
    store(out + i, activate(activation, sum));
  }
}

constexpr int kSliceVectors = kSlice / kLanes;
constexpr int kLeadFloats = 512;  // How far ahead a state is prefetched. A committed one comes from memory.

template <bool Reads>
INLINE void recur_row(const Recurrence& job, int n, const Floats* inputs, Floats* sums) {
  UNROLL for (int c = 0; c < kSliceVectors; ++c) {
    const int at = n * kSlice + c * kLanes;
    if (c == 0) __builtin_prefetch(job.from + at + kLeadFloats);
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

void recall(const float* state, const float* key, const float* query, int size, float* by_key, float* by_query) {
  constexpr int chains = 4 / kSliceVectors;  // Rows take turns among this many sums, to hide their latency.
  Floats keyed[chains][kSliceVectors] = {}, queried[chains][kSliceVectors] = {};
  const auto add_row = [&](int n, int chain) {
    __builtin_prefetch(state + n * kSlice + kLeadFloats);
    UNROLL for (int c = 0; c < kSliceVectors; ++c) {
      const Floats row = load<Floats>(state + n * kSlice + c * kLanes);
      keyed[chain][c] = fma(row, splat(key[n]), keyed[chain][c]);
      queried[chain][c] = fma(row, splat(query[n]), queried[chain][c]);
    }
  };
  int n = 0;
  for (; n + chains <= size; n += chains) {
    UNROLL for (int chain = 0; chain < chains; ++chain)
      add_row(n + chain, chain);
  }
  for (; n < size; ++n) add_row(n, 0);
  UNROLL for (int c = 0; c < kSliceVectors; ++c) {
    UNROLL for (int chain = 1; chain < chains; ++chain) {
      keyed[0][c] += keyed[chain][c];
      queried[0][c] += queried[chain][c];
    }
    store(by_key + c * kLanes, keyed[0][c]);
    store(by_query + c * kLanes, queried[0][c]);
  }
}
