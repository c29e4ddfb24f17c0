#include "selfcheck.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "attention.h"
#include "dispatch.h"
#include "recurrent.h"
#include "sampling.h"

namespace drafttree {
namespace {

constexpr int kWidth = 72, kOutputs = 41, kRows = 37, kMatmulRows = 13, kHeadSize = 24;

struct Outcome {
  std::vector<float> values;
  float tolerance = 0;
  bool invariant = true;
};
using Outcomes = std::map<std::string, Outcome>;

Matrix random_matrix(int rows, int columns, unsigned seed) {
  std::mt19937 random(seed);
  Matrix matrix(rows, columns);
  for (int r = 0; r < rows; ++r) {
    std::generate_n(matrix.row(r), columns, [&] { return float(int(random() % 2001) - 1000) / 1000; });
  }
  return matrix;
}

std::vector<float> flatten(const Matrix& matrix) {
  std::vector<float> values;
  for (int r = 0; r < matrix.rows(); ++r) values.insert(values.end(), matrix.row(r), matrix.row(r) + matrix.columns());
  return values;
}

std::vector<int> first(int count, int start = 0) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), start);
  return numbers;
}

// A weight of random bytes. Bytes that may hold a float's exponent are masked, to keep values finite and small.
Weight random_weight(Device& device, Format format) {
  const FormatInfo& info = kFormatInfo[int(format)];
  const int inputs = round_up(kWidth, info.stored_values), size = info.stored_bytes;
  std::vector<std::byte> bytes(size_t{kOutputs} * inputs / info.stored_values * size), grid(info.grid_bytes);
  std::minstd_rand random(1);
  for (size_t i = 0; i < bytes.size(); ++i) {
    const int at = int(i % size), value = int(random() >> 8 & 255);
    const bool is_exponent = at == 1 || at == 3 || at == size - 1 || (format == Format::Q2_K && at == size - 3);
    bytes[i] = std::byte(is_exponent ? (value & 0x81) | (info.bits < 16 ? 0x18 : 0x3c) : value);
    if (format == Format::MXFP4 && at == 0) bytes[i] = std::byte(120 + value % 4);
  }
  for (std::byte& place : grid) place = std::byte(random() % 3);
  const Source source{bytes, format, kOutputs, inputs, 1, grid};
  return pack_weight(device, source, format, flatten(random_matrix(1, kOutputs, 1)));
}

Outcome try_matmul(Device& device, Format format, bool is_reference) {
  const Weight weight = random_weight(device, format);
  const Matmul& matmul = device.kernels.matmul[int(format)];
  const Matrix x = random_matrix(kMatmulRows, weight.inputs, 2);
  const Norm norm(flatten(random_matrix(1, weight.inputs, 3)), 1e-5f);
  const bool exact = matmul.encoded_bytes == kGroup * sizeof(float);
  Outcome outcome{flatten(gated(device, x, weight, weight, &norm)), exact ? 1e-5f : 0.03f};
  for (int rows = 1; !is_reference && rows < kMatmulRows; ++rows) {
    const std::vector<float> few = flatten(gated(device, take_rows(x, first(rows)), weight, weight, &norm));
    outcome.invariant &= std::equal(few.begin(), few.end(), outcome.values.begin());
  }
  return outcome;
}

// The result is invariant if compression leaves its bits alone.
Outcome try_compressing(Device& device) {
  std::vector<uint16_t> values;
  for (float value : flatten(random_matrix(kOutputs, kWidth, 1)))
    values.push_back(std::bit_cast<uint32_t>(value) >> 16);
  const auto product = [&](bool bf12) {
    const Source source{std::as_bytes(std::span(values)), Format::BF16, kOutputs, kWidth};
    const Weight weight = pack_weight(device, source, Format::BF16, {}, {.streams = bf12 ? 2 : 1, .bf12 = bf12});
    return flatten(gated(device, random_matrix(2, kWidth, 2), weight, weight, nullptr));
  };
  const std::vector<float> compressed = product(true);
  return {compressed, 0.03f, compressed == product(false)};
}

Outcome try_quantizing(Device& device, Format format) {
  const std::vector<float> values = flatten(random_matrix(kOutputs, kWidth, 1));
  const Source source{std::as_bytes(std::span(values)), Format::F32, kOutputs, kWidth};
  return {flatten(embed(pack_weight(device, source, format, {}), first(kOutputs)))};
}

Outcome try_attention(Device& device, CacheType type, float tolerance) {
  const Matrix queries = random_matrix(kRows, 2 * kHeadSize, 4), keys = random_matrix(kRows, kHeadSize, 5);
  const std::vector<float> frequencies = flatten(random_matrix(1, kHeadSize / 2, 6));
  const Matrix bias = random_matrix(2, 9, 8);
  const auto run = [&](const std::vector<int>& rows, const std::vector<int>& parents) {
    Cache cache(1, 1, kHeadSize, type);
    cache.grow(2);
    const Layout layout({{{1, 0}, 0, parents, int(rows.size())}});
    const Matrix asking = take_rows(queries, rows), own = take_rows(keys, rows),
                 cos_sin = rotation(layout, frequencies);
    return flatten(
        attend(device, &asking, &own, &own, &cos_sin, cache, layout, {0, 0.5f, 30, nullptr, nullptr, &bias}));
  };
  std::vector<int> parents = first(kRows, -1), path = first(kRows - 4);
  parents.back() = path.back();  // The last row skips three slots.
  path.push_back(kRows - 1);
  Outcome outcome{run(first(kRows), parents), tolerance};
  const std::vector<float> alone = run(path, first(int(path.size()), -1));
  outcome.invariant = std::equal(alone.end() - 2 * kHeadSize, alone.end(), outcome.values.end() - 2 * kHeadSize);
  return outcome;
}

Outcome try_activation(Device& device, Activation activation) {
  const Weight weight = random_weight(device, Format::F32);
  const Norm norm(flatten(random_matrix(1, kWidth, 3)), 1e-5f, true, flatten(random_matrix(1, kWidth, 4)));
  return {flatten(gated(device, random_matrix(2, kWidth, 2), weight, weight, &norm, activation)), 1e-5f};
}

Outcome try_scan(Device& device, MixerKind kind) {
  const MixerShape shape{2, kHeadSize, 1, 21, 3, kind};
  const Mixer mixer(shape, random_matrix(4, shape.channels(), 1), random_matrix(3, 2, 2),
                    flatten(random_matrix(1, shape.inner(), 3)), 1e-5f, 0, 1);
  const auto run = [&](Recurrent& state, const std::vector<int>& rows, const std::vector<int>& parents) {
    const auto part = [&](int columns) { return take_rows(random_matrix(4, columns, columns), rows); };
    const Layout layout({{{0}, 0, parents, int(rows.size())}});
    const Matrix steps = part(2);
    return flatten(scan(device, part(shape.inner()), part(shape.channels()), steps, mixer, {&state}, layout, 0,
                        kind == MixerKind::deltanet ? &steps : nullptr));
  };
  Recurrent tree(mixer, 1), stepped(mixer, 1);
  Outcome outcome{run(tree, first(4), {-1, 0, 0, 1}), 1e-4f};
  run(stepped, {0, 1}, {-1, 0});
  replay(device, {&mixer}, stepped, {0, 1});
  const std::vector<float> alone = run(stepped, {3}, {-1});
  outcome.invariant = std::equal(alone.rbegin(), alone.rend(), outcome.values.rbegin());
  return outcome;
}

Outcome try_sampling(Device& device) {
  const LogitParams params{kWidth, {3}, 1.5f, {5}, {0.5f}, 0.7f, 50, 0.9f, 0.01f};
  const Matrix logits = random_matrix(1, kWidth, 7);
  const Query query{{segment_of(logits, 0)}, &params, 0x123456789abcdef};
  auto [ids, probs] = rank(device, {&query, 1}, 8, 1.0f).front();
  for (int id : ids) probs.push_back(float(id) / kWidth);
  return {probs, 1e-4f};
}

// A reference only gives values. Every start waits for this check, so it skips the longest test of invariance.
Outcomes try_all(const Kernels& kernels, bool is_reference = false) {
  Device device(kernels, 1);
  Outcomes outcomes{{"attention (fp16)", try_attention(device, CacheType::F16, 1e-3f)},
                    {"attention (int8)", try_attention(device, CacheType::Int8, 1e-2f)},
                    {"compressed bf16", try_compressing(device)},
                    {"attention (fp32)", try_attention(device, CacheType::F32, 1e-5f)},
                    {"GELU", try_activation(device, Activation::gelu)},
                    {"GELU by tanh", try_activation(device, Activation::gelu_tanh)},
                    {"Mamba-2", try_scan(device, MixerKind::mamba2)},
                    {"DeltaNet", try_scan(device, MixerKind::deltanet)},
                    {"soft-capping", try_activation(device, Activation::softcap)},
                    {"sampling", try_sampling(device)}};
  for (int format = 0; format < kFormats; ++format) {
    const std::string name = kFormatInfo[format].name;
    outcomes["matmul (" + name + ")"] = try_matmul(device, Format(format), is_reference);
    if (kernels.matmul[format].quantize) outcomes["quantizing to " + name] = try_quantizing(device, Format(format));
  }
  return outcomes;
}

bool close(const Outcome& found, const Outcome& expected) {
  if (found.values.size() != expected.values.size()) return false;
  float peak = 0;
  for (float value : expected.values) peak = std::max(peak, std::abs(value));
  return std::equal(found.values.begin(), found.values.end(), expected.values.begin(),
                    [&](float a, float b) { return std::abs(a - b) <= found.tolerance * peak; });
}

}  // namespace

std::string self_check(const Kernels& kernels) {
  const Outcomes expected = try_all(find_kernels("portable"), true);
  for (const auto& [name, outcome] : try_all(kernels)) {
    if (!close(outcome, expected.at(name))) return name + " differs from the portable kernels";
    if (!outcome.invariant) return name + " depends on the other rows or on the layout";
  }
  return "";
}

}  // namespace drafttree
