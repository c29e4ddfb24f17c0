#include "linear.h"

#include <algorithm>
#include <utility>

namespace drafttree {
namespace {

constexpr size_t kLeadBytes = 1024;        // How far ahead, in each stream, a lone tile prefetches.
constexpr int kValuesWorthThreads = 8192;  // Fewer activations than this are encoded on one thread.

// Rows are cut into register tiles of nearly equal size.
struct Tiling {
  Tiling(int rows, int max_rows) : rows(rows), tiles((rows + max_rows - 1) / max_rows) {}
  int start(int tile) const { return int(int64_t{rows} * tile / tiles); }
  int rows, tiles;
};

// The activations of one op, encoded once for each format of weight that reads them.
class Inputs {
 public:
  Inputs(Device& device, const Matrix& x, const Norm* norm, std::span<const Weight* const> weights)
      : device_(device), x_(x) {
    require(!norm || norm->size == x.columns(), "the norm does not match the width of its input");
    bool ready[kFormats] = {};
    for (const Weight* weight : weights) {
      require(weight && weight->inputs == x.columns(), "the weight does not match the width of its input");
      require(weight->panel_columns == device.kernels.panel_columns, "the weight was packed for other kernels");
      if (!std::exchange(ready[int(weight->format)], true)) encode(weight->format, norm);
    }
  }

  // Computes one panel of `out`, for all rows. `epilogue` points at column 0 of row 0.
  void multiply(const Weight& weight, int panel, Matrix& out, const Epilogue& epilogue) const {
    const Matmul& matmul = device_.kernels.matmul[int(weight.format)];
    const Tiling tiling(x_.rows(), matmul.max_rows);
    const int groups = weight.groups(), column = panel * weight.panel_columns;
    const size_t row_bytes = groups * matmul.encoded_bytes;
    const size_t first_block = size_t(panel) * groups;
    // A lone tile prefetches just ahead of its own reads. With several tiles, this panel is soon in the CPU's cache,
    // so each of them prefetches an equal part of the next panel.
    const size_t step = (weight.block_bytes + tiling.tiles - 1) / tiling.tiles;
    const size_t tile_prefetch_bytes = groups * step / kStreams;  // In each stream.
    const size_t lead = tiling.tiles == 1 ? kLeadBytes : tiling.tiles * tile_prefetch_bytes;
    const std::byte* next = weight.data.get() + first_block / kStreams * weight.block_bytes + lead;
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      const int row = tiling.start(tile);
      const size_t at = size_t(row) * out.stride() + column;
      matmul.tile({.weights = weight.data.get(),
                   .stream_bytes = weight.stream_bytes(),
                   .first_block = first_block,
                   .superblock = weight.superblock(panel),
                   .inputs = device_.encoded[int(weight.format)].data() + row * row_bytes,
                   .rows = tiling.start(tile + 1) - row,
                   .groups = groups,
                   .prefetch = next + tile * tile_prefetch_bytes,
                   .prefetch_step = step,
                   .out = out.row(0) + at,
                   .out_stride = size_t(out.stride()),
                   .epilogue = {weight.bias.empty() ? nullptr : weight.bias.data() + column, epilogue.activation,
                                epilogue.scale, epilogue.multiply ? epilogue.multiply + at : nullptr,
                                epilogue.residual ? epilogue.residual + at : nullptr}});
    }
  }

 private:
  void encode(Format format, const Norm* norm) {
    const Matmul& matmul = device_.kernels.matmul[int(format)];
    const Tiling tiling(x_.rows(), matmul.max_rows);
    const int groups = x_.stride() / kGroup;
    const size_t size = matmul.encoded_bytes;
    std::byte* out = device_.encoded[int(format)].reserve(size * groups * x_.rows());
    device_.reserve_scratch(x_.stride());
    const auto encode_tile = [&](int tile, int thread) {
      const int start = tiling.start(tile), rows = tiling.start(tile + 1) - start;
      float* normed = device_.scratch[thread].data<float>();
      for (int r = 0; r < rows; ++r) {
        if (norm) norm->apply(device_.kernels, x_.row(start + r), normed);
        matmul.encode(norm ? normed : x_.row(start + r), groups, out + (size_t(start) * groups + r) * size,
                      rows * size);
      }
    };
    if (int64_t{x_.rows()} * x_.stride() >= kValuesWorthThreads) return device_.pool.run(tiling.tiles, encode_tile);
    for (int tile = 0; tile < tiling.tiles; ++tile) encode_tile(tile, 0);
  }

  Device& device_;
  const Matrix& x_;
};

}  // namespace

Norm::Norm(std::span<const float> values, float epsilon, bool centered, std::span<const float> biases)
    : size(int(values.size())),
      weight(values.begin(), values.end()),
      bias(biases.begin(), biases.end()),
      epsilon(epsilon),
      centered(centered) {
  require(bias.empty() || bias.size() == weight.size(), "the bias does not match the norm");
  weight.resize(round_up(size, kGroup));
  if (!bias.empty()) bias.resize(weight.size());
}

void Norm::apply(const Kernels& kernels, const float* row, float* out) const {
  const int padded = int(weight.size());
  if (centered) kernels.center(row, size, padded, out);
  kernels.rms_norm(centered ? out : row, weight.data(), epsilon, size, padded, out);
  if (!bias.empty()) kernels.add(out, 1, bias.data(), padded, out);
}

Activation parse_activation(const std::string& name) {
  constexpr std::array names{"", "silu", "relu", "gelu", "gelu_tanh"};
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "unknown activation");
  return Activation(found - names.begin());
}

Matrix normalize(Device& device, const Matrix& x, const Norm& norm) {
  require(norm.size == x.columns(), "the norm does not match the width of its input");
  Matrix out(x.rows(), x.columns());
  for (int r = 0; r < x.rows(); ++r) norm.apply(device.kernels, x.row(r), out.row(r));
  return out;
}

Matrix add(Device& device, const Matrix& x, float scale, const Matrix* plus) {
  require(!plus || (plus->rows() == x.rows() && plus->columns() == x.columns()), "the summands differ in shape");
  Matrix out(x.rows(), x.columns());
  const std::vector<float> zeros(x.stride());
  for (int r = 0; r < x.rows(); ++r) {
    device.kernels.add(x.row(r), scale, plus ? plus->row(r) : zeros.data(), x.stride(), out.row(r));
  }
  return out;
}

std::vector<Matrix> linear(Device& device, const Matrix& x, std::span<const Weight* const> weights, const Norm* norm,
                           const Matrix* residual, Activation activation, float scale) {
  const Inputs inputs(device, x, norm, weights);
  std::vector<Matrix> outs;
  int panels = 0;
  for (const Weight* weight : weights) {
    require(!residual || (residual->rows() == x.rows() && residual->columns() == weight->outputs),
            "the residual does not match the output");
    outs.emplace_back(x.rows(), weight->outputs);
    panels += weight->panels();
  }
  if (x.rows() == 0) return outs;
  const Epilogue epilogue{.activation = activation, .scale = scale, .residual = residual ? residual->row(0) : nullptr};
  device.pool.run(panels, [&](int panel, int) {
    // The tasks are the first weight's panels, then the second's, and so on.
    size_t index = 0;
    while (panel >= weights[index]->panels()) panel -= weights[index++]->panels();
    inputs.multiply(*weights[index], panel, outs[index], epilogue);
  });
  return outs;
}

Matrix gated(Device& device, const Matrix& x, const Weight& gate, const Weight& up, const Norm* norm,
             Activation activation) {
  require(gate.outputs == up.outputs, "the gate and up weights differ in shape");
  const Weight* both[] = {&gate, &up};
  const Inputs inputs(device, x, norm, both);
  Matrix out(x.rows(), gate.outputs);
  if (x.rows() == 0) return out;
  device.pool.run(gate.panels(), [&](int panel, int) {
    inputs.multiply(gate, panel, out, {.activation = activation});
    inputs.multiply(up, panel, out, {.multiply = out.row(0)});
  });
  return out;
}

Matrix take_rows(const Matrix& x, std::span<const int> rows) {
  Matrix out(int(rows.size()), x.columns());
  for (int r = 0; r < out.rows(); ++r) {
    require(rows[r] >= 0 && rows[r] < x.rows(), "a row is outside the matrix");
    std::copy_n(x.row(rows[r]), x.columns(), out.row(r));
  }
  return out;
}

}  // namespace drafttree
