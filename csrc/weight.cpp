#include "weight.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "half.h"

namespace drafttree {
namespace {

template <class T>
T read(const std::byte* source, size_t index = 0) {
  T value;
  std::memcpy(&value, source + index * sizeof(T), sizeof(T));
  return value;
}

// One column's share of a group: `units` units of `unit_bytes`, then `halves` 16-bit fields.
struct Shape {
  int units, unit_bytes, halves;
  constexpr int bytes() const { return units * unit_bytes + 2 * halves; }
};

constexpr Shape kShapes[kFormats] = {{32, 4, 0}, {32, 2, 0}, {16, 4, 0}, {8, 4, 1}};
constexpr int kLargestShare = 128;

// Calls copy(offset in the panel's group, offset in the column's share, size) for each piece of a column.
template <class Copy>
void for_each_piece(Shape shape, int column, int columns, Copy copy) {
  const int body = shape.units * shape.unit_bytes;
  if (shape.unit_bytes == 4) {
    for (int at = 0; at < body; at += 4) copy(at * columns + column * 4, at, 4);
  }
  for (int at = shape.unit_bytes == 4 ? body : 0; at < shape.bytes(); at += 2) copy(at * columns + column * 2, at, 2);
}

void scatter(Shape shape, const std::byte* share, std::byte* block, int column, int columns) {
  for_each_piece(shape, column, columns,
                 [=](int to, int from, int size) { std::memcpy(block + to, share + from, size); });
}

void gather(const Weight& weight, int output, int group, std::byte* share) {
  require(output >= 0 && output < weight.outputs, "a token id is outside the weight");
  const std::byte* block = weight.block(output / weight.panel_columns, group);
  for_each_piece(kShapes[int(weight.format)], output % weight.panel_columns, weight.panel_columns,
                 [=](int from, int to, int size) { std::memcpy(share + to, block + from, size); });
}

void decode(Format format, const std::byte* share, float* values) {
  switch (format) {
    case Format::F32: std::memcpy(values, share, kGroup * sizeof(float)); break;
    case Format::F16:
      for (int i = 0; i < kGroup; ++i) values[i] = from_half(read<uint16_t>(share, i));
      break;
    case Format::BF16:
      for (int i = 0; i < kGroup; ++i) values[i] = from_bfloat(read<uint16_t>(share, i));
      break;
    case Format::Int8:
      const float scale = from_half(read<uint16_t>(share + kGroup));
      for (int i = 0; i < kGroup; ++i) values[i] = scale * float(int(share[i]) - 128);
  }
}

void quantize_int8(const float* values, std::byte* share) {
  uint32_t peak = 0;
  for (int i = 0; i < kGroup; ++i) peak = std::max(peak, to_bits(values[i]) & 0x7fffffff);
  const uint16_t scale = to_half(from_bits(peak) / 127);
  const float inverse = from_half(scale) > 0 ? 1 / from_half(scale) : 0;
  for (int i = 0; i < kGroup; ++i) {
    share[i] = std::byte(int(std::min(255.0f, std::max(0.0f, values[i] * inverse + 128.5f))));
  }
  std::memcpy(share + kGroup, &scale, 2);
}

}  // namespace

Format parse_format(const std::string& name) {
  const char* names[kFormats] = {"f32", "f16", "bf16", "int8"};
  for (int i = 0; i < kFormats; ++i) {
    if (name == names[i]) return Format(i);
  }
  throw std::invalid_argument("unknown weight format " + name);
}

Weight pack_weight(Device& device, std::span<const std::byte> source, Format stored, int outputs, int inputs,
                   Format format, std::span<const float> bias) {
  require(outputs > 0 && inputs > 0 && outputs <= 1 << 28 && inputs <= 1 << 28, "a weight needs a positive shape");
  require(stored != Format::Int8 && (format == stored || format == Format::Int8), "cannot convert between formats");
  const Shape shape = kShapes[int(format)];
  const size_t source_share = kShapes[int(stored)].bytes(), row_bytes = inputs * source_share / kGroup;
  require(source.size() == outputs * row_bytes, "the weight's bytes do not match its shape");
  require(bias.empty() || int(bias.size()) == outputs, "the bias does not match the weight's outputs");

  const int columns = device.kernels.panel_columns;
  Weight weight{format, outputs, inputs, columns, size_t(shape.bytes()) * columns, nullptr, {bias.begin(), bias.end()}};
  weight.data = device.arena.take(weight.bytes());
  if (!bias.empty()) weight.bias.resize(round_up(outputs, kGroup));

  device.pool.run(weight.panels(), [&](int panel, int) {
    for (int group = 0; group < weight.groups(); ++group) {
      std::byte* target = weight.block(panel, group);
      const size_t at = group * source_share;
      for (int column = 0; column < std::min(columns, outputs - panel * columns); ++column) {
        const std::byte* row = source.data() + size_t(panel * columns + column) * row_bytes;
        std::byte own[kLargestShare];
        const std::byte* share = row + at;
        if (at + source_share > row_bytes) {
          std::fill(std::copy(share, row + row_bytes, own), own + source_share, std::byte{0});
          share = own;
        }
        if (format != stored) {
          float values[kGroup];
          decode(stored, share, values);
          quantize_int8(values, own);
          share = own;
        }
        scatter(shape, share, target, column, columns);
      }
    }
  });
  return weight;
}

Matrix embed(const Weight& weight, std::span<const int> ids) {
  Matrix out(int(ids.size()), weight.inputs);
  for (int r = 0; r < out.rows(); ++r) {
    for (int group = 0; group < weight.groups(); ++group) {
      std::byte share[kLargestShare];
      gather(weight, ids[r], group, share);
      decode(weight.format, share, out.row(r) + group * kGroup);
    }
  }
  return out;
}

Weight subset(const Weight& weight, std::span<const int> ids) {
  require(!ids.empty() && weight.bias.empty(), "a subset needs some rows, of a weight without a bias");
  Weight part = weight;
  part.outputs = int(ids.size());
  const auto buffer = std::make_shared<Buffer>();  // Not from the arena: a request's own subset is short-lived.
  part.data = {buffer, buffer->reserve(part.bytes())};
  std::memset(part.data.get(), 0, part.bytes());
  const int columns = weight.panel_columns;
  for (int r = 0; r < part.outputs; ++r) {
    for (int group = 0; group < weight.groups(); ++group) {
      std::byte share[kLargestShare];
      gather(weight, ids[r], group, share);
      scatter(kShapes[int(weight.format)], share, part.block(r / columns, group), r % columns, columns);
    }
  }
  return part;
}

}  // namespace drafttree
