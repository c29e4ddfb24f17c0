// Exponential and logarithm, to a few units in the last place. A lane's result depends on that lane alone.
#pragma once

// Exactly 0 below -80, which makes masked keys vanish and keeps subnormals out of later products.
INLINE Floats exp(Floats x) {
  const Floats bounded = smaller(splat(80.0f), larger(splat(-80.0f), x));
  const Ints power = round_to_ints(bounded * 1.44269504f);
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Floats rest =
      fma(to_floats(power), splat(2.12194440e-4f), fma(to_floats(power), splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 5040);
  constexpr float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (float term : terms)
    series = fma(series, rest, splat(term));
  return x < -80.0f ? Floats{} : series * (Floats)((Words)(power + 127) << 23);
}

// log((1 + s) / (1 - s)), for |s| up to 0.18.
INLINE Floats log_ratio(Floats s) {
  Floats series = splat(2.0f / 9);
  constexpr float terms[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
  UNROLL for (float term : terms)
    series = fma(series, s * s, splat(term));
  return series * s;
}

// For positive, normal x.
INLINE Floats log(Floats x) {
  const Ints power = ((Ints)x - 0x3f3504f3) >> 23;  // Leaves a mantissa between sqrt(1/2) and sqrt(2).
  const Floats mantissa = (Floats)((Words)x - ((Words)power << 23));
  return fma(to_floats(power), splat(0.693147181f), log_ratio((mantissa - 1.0f) / (mantissa + 1.0f)));
}

INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// With formula 7.1.26 of Abramowitz and Stegun for the error function, which is within 1.5e-7.
INLINE Floats gelu(Floats x) {
  const Floats z = magnitude(x) * 0.707106781f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Floats series = splat(1.061405429f);
  constexpr float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  UNROLL for (float term : terms)
    series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x > 0.0f ? 1.0f - tail : tail);
}

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu: return silu(x);
    case Activation::relu: return larger(x, Floats{});
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return x / (1.0f + exp(-1.595769122f * (x + 0.044715f * x * x * x)));
    case Activation::sigmoid: return 1.0f / (1.0f + exp(-x));
    case Activation::softcap: return 1.0f - 2.0f / (1.0f + exp(x + x));
    case Activation::relu2: return larger(x, Floats{}) * larger(x, Floats{});
    case Activation::clamped_swiglu: return silu(smaller(splat(7.0f), x) * 1.702f) * (1 / 1.702f);
    case Activation::clamped_plus_one: return smaller(splat(7.0f), larger(splat(-7.0f), x)) + 1.0f;
    default: return x;
  }
}
