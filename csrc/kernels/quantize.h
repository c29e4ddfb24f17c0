// Quantizes a block of weights, one column to a lane. No operation is fused, so every instruction set agrees.
#pragma once

// Searches for each group's scale. An attempt maps the value of largest magnitude to level -reach, rounds the group,
// and fits a scale to those levels by least squares. The fit with the least error wins. At four bits the errors of
// large values get more weight: the model suffers most when those are clipped.
template <Format F>
void quantize(const float* values, std::byte* block) {
  using T = Traits<F>;
  constexpr float middle = T::kMiddle;
  constexpr float longest = T::kBits == 8 ? middle : middle + 0.5f, spacing = T::kBits == 8 ? 1.0f : 0.5f;
  for (int c = 0; c < kPanelVectors; ++c) {
    const auto value = [&](int i) { return load<Floats>(values + i * kPanel + c * kLanes); };
    const auto level = [&](int i, Floats inverse) {
      return round_to_ints(smaller(splat(middle - 1), larger(splat(-middle), value(i) * inverse)));
    };
    Floats low{}, high{}, energy{};
    for (int i = 0; i < kGroup; ++i) {
      low = smaller(low, value(i));
      high = larger(high, value(i));
      energy += value(i) * value(i);
    }
    const Floats per_energy = energy > 1e-30f ? float(kGroup) / energy : Floats{};
    const Floats peak = high > -low ? high : low, unit = magnitude(peak) > 1e-30f ? -1.0f / peak : Floats{};

    Floats scale{}, best{};
    for (int attempt = 0; attempt < (T::kBits == 8 ? 6 : 4); ++attempt) {
      const float reach = longest - spacing * float(attempt);
      Floats products{}, squares{};
      for (int i = 0; i < kGroup; ++i) {
        const Floats rounded = to_floats(level(i, unit * reach));
        const Floats weighted = T::kBits == 4 ? rounded * (0.5f + value(i) * value(i) * per_energy) : rounded;
        products += weighted * value(i);
        squares += weighted * rounded;
      }
      const Floats fitted = products / larger(squares, splat(1.0f)), explained = fitted * products;
      scale = explained > best ? fitted : scale;
      best = larger(explained, best);
    }

    auto* stored = reinterpret_cast<uint16_t*>(block + 4 * T::kUnits * kPanel) + c * kLanes;
    store_half(stored, smaller(splat(kHalfMax), larger(splat(-kHalfMax), scale)));
    scale = load_half(stored);
    const Floats inverse = scale != 0.0f ? 1.0f / scale : Floats{};
    Words quads[8] = {};
    for (int i = 0; i < kGroup; ++i) quads[i / 4] |= (Words)(level(i, inverse) + T::kMiddle) << i % 4 * 8;
    UNROLL for (int index = 0; index < T::kUnits; ++index) {
      store(block + (index * kPanelVectors + c) * kVectorBytes, pack_unit<T::kBits>(quads, index));
    }
  }
}
