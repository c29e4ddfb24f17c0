#include "linear.h"

#include <algorithm>
#include <utility>

namespace drafttree {
namespace {

constexpr int kValuesWorthThreads = 4096;  // Fewer activations than this are normed and encoded on one thread.
constexpr int kGroupsPerTask = 16;         // In encoding.

// Runs the tasks on the pool, if `x` is large enough to repay waking it.
template <class Body>
void run_over(Device& device, const Matrix& x, int tasks, const Body& body) {
  if (int64_t{x.rows()} * x.stride() >= kValuesWorthThreads) return device.pool.run(tasks, body);
  for (int task = 0; task < tasks; ++task) body(task, 0);
}

// A task of a matmul takes kPanel columns, which are one panel or several.
int tasks_of(const Weight& weight) { return round_up(weight.outputs, kPanel) / kPanel; }

// The activations of one op, cut into tiles of nearly equal numbers of rows, and encoded for each format of weight.
class Inputs {
 public:
  Inputs(Device& device, const Matrix& x, const Norm* norm, std::span<const Weight* const> weights)
      : device_(device), rows_(x.rows()), tiles_((rows_ + kTileRows - 1) / kTileRows) {
    const std::optional<Matrix> normed = norm ? std::optional(normalize(device, x, *norm)) : std::nullopt;
    bool ready[kFormats] = {};
    for (const Weight* weight : weights) {
      require(weight && weight->inputs == x.columns(), "the weight does not match the width of its input");
      require(weight->panel_columns == device.kernels.matmul[int(weight->format)].panel_columns,
              "the weight was packed for other kernels");
      if (!std::exchange(ready[int(weight->format)], true)) encode(weight->format, normed ? *normed : x);
    }
  }

  // Computes one task's columns of `out`, for all rows. `epilogue` points at column 0 of row 0.
  void multiply(const Weight& weight, int task, Matrix& out, const Epilogue& epilogue) const {
    const int panels = kPanel / weight.panel_columns;
    for (int panel = task * panels; panel < (task + 1) * panels; ++panel) multiply_panel(weight, panel, out, epilogue);
  }

 private:
  void multiply_panel(const Weight& weight, int panel, Matrix& out, const Epilogue& epilogue) const {
    const Matmul& matmul = device_.kernels.matmul[int(weight.format)];
    const FormatInfo& info = kFormatInfo[int(weight.format)];
    const int groups = weight.groups(), column = panel * weight.panel_columns;
    for (int tile = 0; tile < tiles_; ++tile) {
      const size_t row = first_row(tile), at = row * out.stride() + column;
      matmul.tile(
          {.weights = weight.data.get(),
           .layout = weight.layout,
           .stream_bytes = weight.stream_bytes,
           .first_block = size_t(panel) * groups,
           .superblock = weight.superblock(panel),
           .table = &info.table,
           .high_bytes = weight.bf12 ? weight.bf12->high_bytes() : nullptr,
           .escapes = weight.bf12 ? weight.bf12->escapes(panel) : nullptr,
           .inputs = device_.encoded[int(weight.format)].data() + row * groups * matmul.encoded_bytes,
           .rows = first_row(tile + 1) - int(row),
           .groups = groups,
           .out = out.row(0) + at,
           .out_stride = size_t(out.stride()),
           .epilogue = {weight.bias.empty() ? nullptr : weight.bias.data() + column, epilogue.activation,
                        epilogue.scale, epilogue.multiply ? epilogue.multiply + at : nullptr,
                        epilogue.residual ? epilogue.residual + at : nullptr, weight.factor * info.table.unit}});
    }
  }

  int first_row(int tile) const { return int(int64_t{rows_} * tile / tiles_); }

  // Each tile is encoded as [group][row]. A task takes some groups of one tile.
  void encode(Format format, const Matrix& x) {
    const Matmul& matmul = device_.kernels.matmul[int(format)];
    const int groups = x.stride() / kGroup, slices = (groups + kGroupsPerTask - 1) / kGroupsPerTask;
    const size_t size = matmul.encoded_bytes;
    std::byte* out = device_.encoded[int(format)].reserve(size * groups * rows_);
    run_over(device_, x, tiles_ * slices, [&](int task, int) {
      const int start = first_row(task / slices), rows = first_row(task / slices + 1) - start;
      const int group = task % slices * kGroupsPerTask, count = std::min(kGroupsPerTask, groups - group);
      std::byte* slice = out + (size_t(start) * groups + size_t(group) * rows) * size;
      for (int r = 0; r < rows; ++r) {
        matmul.encode(x.row(start + r) + group * kGroup, count, slice + r * size, rows * size);
      }
    });
  }

  Device& device_;
  const int rows_, tiles_;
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
  constexpr std::array names{"", "silu", "relu", "gelu", "gelu_tanh", "sigmoid", "softcap"};
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "unknown activation");
  return Activation(found - names.begin());
}

Matrix normalize(Device& device, const Matrix& x, const Norm& norm) {
  require(norm.size == x.columns(), "the norm does not match the width of its input");
  Matrix out(x.rows(), x.columns());
  run_over(device, x, x.rows(), [&](int r, int) { norm.apply(device.kernels, x.row(r), out.row(r)); });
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

Matrix add_normed(Device& device, const Matrix& x, const Matrix& update, const Norm& norm, float scale) {
  require(update.rows() == x.rows() && update.columns() == x.columns() && norm.size == x.columns(),
          "the summands and the norm differ in shape");
  Matrix out(x.rows(), x.columns());
  run_over(device, x, x.rows(), [&](int r, int) {
    float* row = out.row(r);
    norm.apply(device.kernels, update.row(r), row);
    device.kernels.add(row, 1, x.row(r), x.stride(), row);
    for (int i = 0; scale != 1 && i < x.columns(); ++i) row[i] *= scale;
  });
  return out;
}

Matrix gate(Device& device, const Matrix& values, const Matrix& gates, Activation activation) {
  require(gates.rows() == values.rows() && gates.columns() > 0 && values.columns() % gates.columns() == 0,
          "the gates do not match the values");
  Matrix out(values.rows(), values.columns());
  const int repeats = values.columns() / gates.columns();
  run_over(device, values, values.rows(), [&](int r, int) {
    float* row = out.row(r);
    for (int i = 0; repeats > 1 && i < gates.columns(); ++i) std::fill_n(row + i * repeats, repeats, gates.row(r)[i]);
    device.kernels.gate(values.row(r), repeats > 1 ? row : gates.row(r), out.stride(), activation, row);
  });
  return out;
}

std::vector<Matrix> linear(Device& device, const Matrix& x, std::span<const Weight* const> weights, const Norm* norm,
                           const Matrix* residual, Activation activation, float scale) {
  const Inputs inputs(device, x, norm, weights);
  std::vector<Matrix> outs;
  int tasks = 0;
  for (const Weight* weight : weights) {
    require(!residual || (residual->rows() == x.rows() && residual->columns() == weight->outputs),
            "the residual does not match the output");
    outs.emplace_back(x.rows(), weight->outputs);
    tasks += tasks_of(*weight);
  }
  if (x.rows() == 0) return outs;
  const Epilogue epilogue{.activation = activation, .scale = scale, .residual = residual ? residual->row(0) : nullptr};
  device.pool.run(tasks, [&](int task, int) {
    // The first weight's tasks come first, then the second's, and so on.
    size_t index = 0;
    while (task >= tasks_of(*weights[index])) task -= tasks_of(*weights[index++]);
    inputs.multiply(*weights[index], task, outs[index], epilogue);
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
  device.pool.run(tasks_of(gate), [&](int task, int) {
    inputs.multiply(gate, task, out, {.activation = activation});
    inputs.multiply(up, task, out, {.multiply = out.row(0)});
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

Matrix take_columns(const Matrix& x, int first, int count) {
  require(first >= 0 && count > 0 && count <= x.columns() - first, "a column is outside the matrix");
  Matrix out(x.rows(), count);
  for (int r = 0; r < x.rows(); ++r) std::copy_n(x.row(r) + first, count, out.row(r));
  return out;
}

}  // namespace drafttree
