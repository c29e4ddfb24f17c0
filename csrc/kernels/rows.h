// Kernels over one row of values.
#pragma once

void rms_norm(const float* row, const float* weight, float epsilon, int count, int size, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) squares = fma(load<Floats>(row + i), load<Floats>(row + i), squares);
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / float(count) + epsilon);
  for (int i = 0; i < size; i += kLanes) store(out + i, load<Floats>(row + i) * scale * load<Floats>(weight + i));
}

void center(const float* row, int count, int size, float* out) {
  Floats sums{};
  for (int i = 0; i < size; i += kLanes) sums += load<Floats>(row + i);
  const float mean = sum_lanes(sums) / float(count);
  for (int i = 0; i < size; i += kLanes) store(out + i, load<Floats>(row + i) - mean);
  for (int i = count; i < size; ++i) out[i] = 0;
}

void add(const float* row, float scale, const float* plus, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) store(out + i, load<Floats>(row + i) * scale + load<Floats>(plus + i));
}

void gate(const float* values, const float* gates, int size, Activation activation, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    store(out + i, load<Floats>(values + i) * activate(activation, load<Floats>(gates + i)));
  }
}

float dot(const float* first, const float* second, int size) {
  Floats sums{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) sums = fma(load<Floats>(first + i), load<Floats>(second + i), sums);
  float sum = sum_lanes(sums);
  for (; i < size; ++i) sum += first[i] * second[i];
  return sum;
}

void rotate(const float* __restrict head, const float* __restrict cos_sin, int half, float scale,
            float* __restrict out) {
  for (int i = 0; i < half; ++i) {
    out[i] = (head[i] * cos_sin[i] - head[half + i] * cos_sin[half + i]) * scale;
    out[half + i] = (head[half + i] * cos_sin[i] + head[i] * cos_sin[half + i]) * scale;
  }
}

void to_halves(const float* values, int size, uint16_t* out) {
  for (int i = 0; i < size; i += kLanes) {
    store_half(out + i, smaller(splat(kHalfMax), larger(splat(-kHalfMax), load<Floats>(values + i))));
  }
}

float maximum(const float* values, int size) {
  Floats even = splat(-__builtin_inff()), odd = even;
  for (int i = 0; i < size; i += 2 * kLanes) {
    even = larger(load<Floats>(values + i), even);
    odd = larger(load<Floats>(values + i + kLanes), odd);
  }
  return max_lane(larger(even, odd));
}

float exponentiate(const float* values, int size, float shift, float scale, float* out) {
  Floats sums{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats power = (load<Floats>(values + i) - shift) * scale;
    const Floats result = any(~(power < -80.0f)) ? exp(power) : Floats{};
    store(out + i, result);
    sums += result;
  }
  return sum_lanes(sums);
}

int find_above(const float* values, int start, int size, float threshold) {
  int i = start;
  while (i + kLanes <= size && !any(load<Floats>(values + i) > threshold)) i += kLanes;
  while (i < size && !(values[i] > threshold)) ++i;
  return i;
}

INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Gumbel noise is -log(-log(1 - v)) for uniform v. Large noise comes from small v, where floats are dense,
// so even very rare tokens keep their true chance. The noise lies between -2.9 and 22.2.
void add_noise(float* values, const int* ids, int size, uint64_t key, float scale, float floor) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats value = load<Floats>(values + i);
    if (!any(value > floor)) continue;
    const Words bits = scramble(scramble(load<Words>(ids + i) ^ uint32_t(key)) + uint32_t(key >> 32));
    const Floats v = smaller((to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1.0f - 0x1p-24f));
    const Floats exponential = v < 0.25f ? log_ratio(v / (2.0f - v)) : -log(1.0f - v);
    store(values + i, fma(log(exponential), splat(-scale), value));
  }
}
