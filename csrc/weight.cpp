#include "weight.h"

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
        superblock(weight.superblock(panel) + size_t(group / kSuperblockGroups) * 4 * columns) {}

  // Calls copy(address in the weight, address in the column block, bytes) for each unit and field.
  template <class Copy>
  void for_each_piece(int column, ColumnBlock& column_block, Copy copy) const {
    using T = Traits<F>;
    for (int i = 0; i < T::kUnits; ++i) copy(block + 4 * (i * columns + column), column_block.units + i, 4);
    for (int i = 0; i < T::kHalves; ++i)
      copy(block + 2 * ((2 * T::kUnits + i) * columns + column), column_block.halves + i, 2);
    if constexpr (T::kHasSuperblock) {
      for (int i = 0; i < 2; ++i) copy(superblock + 2 * (i * columns + column), column_block.superblock + i, 2);
    }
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
  Place<F>(weight, output / weight.panel_columns, group).get(output % weight.panel_columns, column_block);
}

// Returns the bytes in one row.
size_t check_source(const Source& source) {
  const FormatInfo& info = kFormatInfo[int(source.format)];
  require(source.outputs > 0 && source.inputs > 0 && source.outputs <= 1 << 28 && source.inputs <= 1 << 28,
          "a weight needs a positive shape");
  require(source.inputs % info.stored_values == 0, "a row must hold whole blocks");
  const size_t row_bytes = size_t(source.inputs / info.stored_values) * info.stored_bytes;
  require(source.bytes.size() == source.outputs * row_bytes, "the weight's bytes do not match its shape");
  return row_bytes;
}

template <Format Stored>
void pack_panel(const Kernels& kernels, const Source& source, size_t row_bytes, const Weight& weight, int panel) {
  const int columns = weight.panel_columns, used = std::min(columns, source.outputs - panel * columns);
  const std::byte* rows = source.bytes.data() + size_t(std::min(panel * columns, source.outputs)) * row_bytes;
  alignas(64) float values[kGroup * kGroup] = {};   // No panel is wider than a group.
  const std::byte* next = rows + used * row_bytes;  // The next panel's rows are fetched in the order of the file.
  const size_t group_bytes = row_bytes / weight.groups();
  ColumnBlock column_block;
  for (int group = 0; group < weight.groups(); ++group) {
    if (weight.format == Stored) {
      const Place<Stored> place(weight, panel, group);
      for (int column = 0; column < used; ++column) {
        __builtin_prefetch(next + (size_t(group) * columns + column) * group_bytes);
        read_column_block<Stored>(rows + column * row_bytes, row_bytes, group, column_block);
        place.put(column, column_block);
      }
    } else {
      for (int column = 0; column < used; ++column) {
        read_column_block<Stored>(rows + column * row_bytes, row_bytes, group, column_block);
        decode_column_block<Stored>(column_block, values + column, columns);
      }
      kernels.matmul[int(weight.format)].quantize(values, weight.block(panel, group));
    }
  }
}

}  // namespace

Format parse_format(const std::string& name) {
  for (int i = 0; i < kFormats; ++i) {
    if (name == kFormatInfo[i].name) return Format(i);
  }
  throw std::invalid_argument("unknown weight format " + name);
}

Weight pack_weight(Device& device, const Source& source, Format format, std::span<const float> bias) {
  const size_t row_bytes = check_source(source);
  require(format == source.format || device.kernels.matmul[int(format)].quantize, "cannot convert between formats");
  require(bias.empty() || int(bias.size()) == source.outputs, "the bias does not match the weight's outputs");

  Weight weight{format, source.outputs, source.inputs, device.kernels.panel_columns};
  with_format(format, [&]<Format F> {
    weight.block_bytes = size_t{Traits<F>::kColumnBlockBytes} * weight.panel_columns;
    weight.superblock_bytes =
        Traits<F>::kHasSuperblock ? size_t(weight.groups() / kSuperblockGroups) * 4 * weight.panel_columns : 0;
  });
  weight.data = device.arena.take(weight.bytes());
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
        read_column_block<F>(source.bytes.data() + r * row_bytes, row_bytes, group, column_block);
        decode_column_block<F>(column_block, out.row(r) + group * kGroup);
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
        decode_column_block<F>(column_block, out.row(r) + group * kGroup);
      }
    }
  });
  return out;
}

Weight subset(const Weight& weight, std::span<const int> ids) {
  require(!ids.empty(), "a subset needs some rows");
  Weight part = weight;
  part.outputs = int(ids.size());
  const auto buffer = std::make_shared<Buffer>();  // Not from the arena: a request's own subset is short-lived.
  part.data = {buffer, buffer->reserve(part.bytes())};
  std::memset(part.data.get(), 0, part.bytes());
  with_format(weight.format, [&]<Format F> {
    ColumnBlock column_block;
    for (int r = 0; r < part.outputs; ++r) {
      for (int group = 0; group < weight.groups(); ++group) {
        gather<F>(weight, ids[r], group, column_block);
        Place<F>(part, r / part.panel_columns, group).put(r % part.panel_columns, column_block);
      }
    }
  });
  if (!weight.bias.empty()) {
    part.bias.assign(round_up(part.outputs, kGroup), 0.0f);
    for (int r = 0; r < part.outputs; ++r) part.bias[r] = weight.bias[ids[r]];
  }
  return part;
}

}  // namespace drafttree
