#include "matmul.h"

#include <algorithm>
#include <utility>

namespace drafttree {

Inputs::Inputs(Device& device, const Matrix& x, std::span<const Weight* const> weights, const RowBatches& batches)
    : device_(device), first_tiles_{0}, first_rows_{0} {
  for (size_t batch = 0; batch + 1 < batches.starts.size(); ++batch) {
    const int start = batches.starts[batch], rows = batches.starts[batch + 1] - start;
    const int tiles = (rows + kTileRows - 1) / kTileRows;
    for (int tile = 1; tile <= tiles; ++tile) first_rows_.push_back(start + int(int64_t{rows} * tile / tiles));
    first_tiles_.push_back(first_tiles_.back() + tiles);
  }
  bool ready[kFormats] = {};
  for (const Weight* weight : weights) {
    require(weight && weight->inputs == x.columns(), "the weight does not match the width of its input");
    require(weight->panel_columns == device.kernels.matmul[int(weight->format)].panel_columns,
            "the weight was packed for other kernels");
    if (!std::exchange(ready[int(weight->format)], true)) encode(weight->format, x, batches.rows);
  }
}

// Each tile is encoded as [group][row]. A task takes some groups of one tile.
void Inputs::encode(Format format, const Matrix& x, std::span<const int> gathered) {
  constexpr int kGroupsPerTask = 16;
  const Matmul& matmul = device_.kernels.matmul[int(format)];
  const int groups = x.stride() / kGroup, slices = (groups + kGroupsPerTask - 1) / kGroupsPerTask;
  const size_t size = matmul.encoded_bytes;
  std::byte* out = device_.encoded[int(format)].reserve(size * groups * first_rows_.back());
  run_over(device_, int64_t{first_rows_.back()} * x.stride(), first_tiles_.back() * slices, [&](int task, int) {
    const int start = first_rows_[task / slices], rows = first_rows_[task / slices + 1] - start;
    const int group = task % slices * kGroupsPerTask, count = std::min(kGroupsPerTask, groups - group);
    std::byte* slice = out + (size_t(start) * groups + size_t(group) * rows) * size;
    for (int r = 0; r < rows; ++r) {
      const float* row = x.row(gathered.empty() ? start + r : gathered[start + r]);
      matmul.encode(row + group * kGroup, count, slice + r * size, rows * size);
    }
  });
}

void Inputs::multiply(const Weight& weight, int task, Matrix& out, const Epilogue& epilogue, int batch) const {
  const int panels = kPanel / weight.panel_columns;
  for (int panel = task * panels; panel < (task + 1) * panels; ++panel) {
    for (int tile = first_tiles_[batch]; tile < first_tiles_[batch + 1]; ++tile) {
      multiply_tile(weight, panel, tile, out, epilogue);
    }
  }
}

void Inputs::multiply_tile(const Weight& weight, int panel, int tile, Matrix& out, const Epilogue& epilogue) const {
  const Matmul& matmul = device_.kernels.matmul[int(weight.format)];
  const FormatInfo& info = kFormatInfo[int(weight.format)];
  const int groups = weight.groups(), column = panel * weight.panel_columns;
  const size_t row = first_rows_[tile], at = row * out.stride() + column;
  matmul.tile({.weights = weight.data.get(),
               .layout = weight.layout,
               .stream_bytes = weight.stream_bytes,
               .first_block = size_t(panel) * groups,
               .superblock = weight.superblock(panel),
               .table = &info.table,
               .high_bytes = weight.bf12 ? weight.bf12->high_bytes() : nullptr,
               .escapes = weight.bf12 ? weight.bf12->escapes(panel) : nullptr,
               .inputs = device_.encoded[int(weight.format)].data() + row * groups * matmul.encoded_bytes,
               .rows = first_rows_[tile + 1] - int(row),
               .groups = groups,
               .out = out.row(0) + at,
               .out_stride = size_t(out.stride()),
               .epilogue = {weight.bias.empty() ? nullptr : weight.bias.data() + column, epilogue.activation,
                            epilogue.scale, epilogue.multiply ? epilogue.multiply + at : nullptr,
                            epilogue.residual ? epilogue.residual + at : nullptr, weight.factor * info.table.unit}});
}

}  // namespace drafttree
