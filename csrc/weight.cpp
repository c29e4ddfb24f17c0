#include "weight.h"

#include <bit>
#include <utility>

#include "ggml_blocks.h"

namespace drafttree {
namespace {

// Calls body.operator()<format>(), so that the loops inside know their sizes.
template <int Index = 0, class Body>
void with_format(Format format, const Body& body) {
  if (int(format) == Index) return body.template operator()<Format(Index)>();
  if constexpr (Index + 1 < kFormats) with_format<Index + 1>(format, body);
}

// Moves column blocks into and out of one packed block, where the pieces of a column lie `columns` pieces apart.
template <Format F>
struct Place {
  Place(const Weight& weight, int panel, int group)
      : columns(weight.panel_columns),
        block(weight.block(panel, group)),
        superblock(weight.superblock(panel) +
                   size_t(group / kSuperblockGroups) * 2 * Traits<F>::kSuperblockHalves * kPanel) {}

  // Calls copy(address in the weight, address in the column block, bytes) for each unit and field.
  template <class Copy>
  void for_each_piece(int column, ColumnBlock& column_block, Copy copy) const {
    using T = Traits<F>;
    for (int i = 0; i < T::kUnits; ++i) copy(block + 4 * (i * columns + column), column_block.units + i, 4);
    for (int i = 0; i < T::kHalves; ++i)
      copy(block + 2 * ((2 * T::kUnits + i) * columns + column), column_block.halves + i, 2);
    for (int i = 0; i < T::kSuperblockHalves; ++i)
      copy(superblock + 2 * (i * kPanel + column), column_block.superblock + i, 2);
  }
  void put(int column, ColumnBlock& column_block) const {
    for_each_piece(column, column_block,
                   [](void* placed, const void* own, size_t size) { std::memcpy(placed, own, size); });
  }
  void get(int column, ColumnBlock& column_block) const {
    for_each_piece(column, column_block,
                   [](const void* placed, void* own, size_t size) { std::memcpy(own, placed, size); });
  }

  size_t columns;
  std::byte *block, *superblock;
};

template <Format F>
void gather(const Weight& weight, int output, int group, ColumnBlock& column_block) {
  require(output >= 0 && output < weight.outputs, "a token id is outside the weight");
  const int panel = output / weight.panel_columns, column = output % weight.panel_columns;
  if (!weight.bf12) return Place<F>(weight, panel, group).get(column, column_block);
  weight.bf12->expand_column(weight.block(panel, group), panel, group, column, column_block.units);
}

// Returns the bytes in one row.
size_t check_source(const Source& source) {
  const FormatInfo& info = kFormatInfo[int(source.format)];
  require(source.outputs > 0 && source.inputs > 0 && source.outputs <= 1 << 28 && source.inputs <= 1 << 28,
          "a weight needs a positive shape");
  require(source.inputs % info.stored_values == 0, "a row must hold whole blocks");
  const size_t row_bytes = size_t(source.inputs / info.stored_values) * info.stored_bytes;
  require(source.bytes.size() == source.outputs * row_bytes, "the weight's bytes do not match its shape");
  require(int(source.grid.size()) == info.grid_bytes, "the grid does not match the format");
  return row_bytes;
}

template <Format Stored>
void pack_panel(const Kernels& kernels, const Source& source, size_t row_bytes, Weight& weight, int panel) {
  const int columns = weight.panel_columns, used = std::min(columns, source.outputs - panel * columns);
  const std::byte* rows = source.bytes.data() + size_t(std::min(panel * columns, source.outputs)) * row_bytes;
  const std::byte* next = rows + used * row_bytes;  // The next panel's rows are fetched in the order of the file.
  const size_t group_bytes = row_bytes / weight.groups();
  alignas(64) float values[kGroup * kPanel] = {};
  alignas(64) Bf12::Block uncompressed = {};
  ColumnBlock column_block;
  for (int group = 0; group < weight.groups(); ++group) {
    Place<Stored> place(weight, panel, group);
    if (weight.bf12) place.block = reinterpret_cast<std::byte*>(uncompressed.data());
    for (int column = 0; column < used; ++column) {
      __builtin_prefetch(next + (size_t(group) * columns + column) * group_bytes, 0, 2);
      read_column_block<Stored>(rows + column * row_bytes, row_bytes, group, source.grid.data(), column_block);
      if (weight.format == Stored) {
        place.put(column, column_block);
      } else {
        decode_column_block<Stored>(column_block, group, 1, values + column, kPanel);
      }
    }
    if (weight.bf12) weight.bf12->compress(uncompressed, panel, group, weight.block(panel, group));
    if (weight.format != Stored) kernels.matmul[int(weight.format)].quantize(values, weight.block(panel, group));
  }
}

}  // namespace

Weight::Weight(const Kernels& kernels, Format format, int outputs, int inputs, WeightLayout given)
    : format(format),
      outputs(outputs),
      inputs(inputs),
      panel_columns(kernels.matmul[int(format)].panel_columns),
      layout(given) {
  require(std::has_single_bit(unsigned(layout.streams)) && layout.streams <= 8, "streams must be 1, 2, 4 or 8");
  layout.bf12 &= format == Format::BF16;
  with_format(format, [&]<Format F> {
    block_bytes = size_t(layout.bf12 ? Bf12::kColumnBlockBytes : Traits<F>::kColumnBlockBytes) * panel_columns;
    superblock_bytes = size_t(groups() / kSuperblockGroups) * 2 * Traits<F>::kSuperblockHalves * kPanel;
  });
  // The extra block keeps the streams from lying a power of two apart, in the same cache sets and memory banks.
  stream_bytes = (size_t(panels()) * groups() / layout.streams + 1) * block_bytes;
}

Format parse_format(const std::string& name) {
  for (int i = 0; i < kFormats; ++i) {
    if (name == kFormatInfo[i].name) return Format(i);
  }
  throw std::invalid_argument("unknown weight format " + name);
}

size_t held_bytes(Format format) {
  size_t bytes = 0;
  with_format(format, [&]<Format F> {
    bytes = kSuperblockGroups * Traits<F>::kColumnBlockBytes + 2 * Traits<F>::kSuperblockHalves;
  });
  return bytes;
}

Weight pack_weight(Device& device, const Source& source, Format format, std::span<const float> bias,
                   WeightLayout layout) {
  const size_t row_bytes = check_source(source);
  require(format == source.format || device.kernels.matmul[int(format)].quantize, "cannot convert between formats");
  require(bias.empty() || int(bias.size()) == source.outputs, "the bias does not match the weight's outputs");

  const auto least = layout.bf12 && format == Format::BF16 ? Bf12::least_magnitude(source.bytes) : std::nullopt;
  layout.bf12 = least.has_value();
  Weight weight(device.kernels, format, source.outputs, source.inputs, layout);
  if (least) weight.bf12.emplace(*least, weight.panels(), weight.panel_columns);
  weight.data = device.arena.take(weight.bytes());
  weight.factor = source.factor;
  weight.bias.assign(bias.begin(), bias.end());
  if (!bias.empty()) weight.bias.resize(round_up(source.outputs, kGroup));
  with_format(source.format, [&]<Format F> {
    device.pool.run(weight.panels(),
                    [&](int panel, int) { pack_panel<F>(device.kernels, source, row_bytes, weight, panel); });
  });
  return weight;
}

Matrix decode(const Source& source) {
  const size_t row_bytes = check_source(source);
  Matrix out(source.outputs, source.inputs);
  with_format(source.format, [&]<Format F> {
    ColumnBlock column_block;
    for (int r = 0; r < out.rows(); ++r) {
      for (int group = 0; group < out.stride() / kGroup; ++group) {
        read_column_block<F>(source.bytes.data() + r * row_bytes, row_bytes, group, source.grid.data(), column_block);
        decode_column_block<F>(column_block, group, source.factor, out.row(r) + group * kGroup);
      }
    }
  });
  return out;
}

Matrix embed(const Weight& weight, std::span<const int> ids) {
  Matrix out(int(ids.size()), weight.inputs);
  with_format(weight.format, [&]<Format F> {
    ColumnBlock column_block;
    for (int r = 0; r < out.rows(); ++r) {
      for (int group = 0; group < weight.groups(); ++group) {
        gather<F>(weight, ids[r], group, column_block);
        decode_column_block<F>(column_block, group, weight.factor, out.row(r) + group * kGroup);
      }
    }
  });
  return out;
}

Weight subset(Device& device, const Weight& weight, std::span<const int> ids) {
  require(!ids.empty(), "a subset needs some rows");
  WeightLayout layout = weight.layout;
  layout.bf12 = false;
  Weight part(device.kernels, weight.format, int(ids.size()), weight.inputs, layout);
  const auto buffer = std::make_shared<Buffer>();  // Not from the arena: a request's own subset is short-lived.
  part.data = {buffer, buffer->reserve(part.bytes())};
  std::memset(part.data.get(), 0, part.bytes());
  part.factor = weight.factor;
  const int columns = part.panel_columns;
  with_format(weight.format, [&]<Format F> {
    device.pool.run(part.panels(), [&](int panel, int) {
      ColumnBlock column_block;
      for (int group = 0; group < weight.groups(); ++group) {
        const Place<F> place(part, panel, group);
        for (int r = panel * columns; r < std::min(part.outputs, (panel + 1) * columns); ++r) {
          gather<F>(weight, ids[r], group, column_block);
          place.put(r % columns, column_block);
        }
      }
    });
  });
  if (!weight.bias.empty()) {
    part.bias.assign(round_up(part.outputs, kGroup), 0.0f);
    for (int r = 0; r < part.outputs; ++r) part.bias[r] = weight.bias[ids[r]];
  }
  return part;
}

}  // namespace drafttree
