#include "linear.h"

#include <algorithm>

#include "matmul.h"

namespace drafttree {
namespace {

template <class Body>
void for_each_row(Device& device, const Matrix& x, const Body& body) {
  run_over(device, int64_t{x.rows()} * x.stride(), x.rows(), body);
}

Inputs normed_inputs(Device& device, const Matrix& x, const Norm* norm, std::span<const Weight* const> weights) {
  return norm ? Inputs(device, normalize(device, x, *norm), weights) : Inputs(device, x, weights);
}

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
  constexpr std::array names{"", "silu", "relu", "gelu", "gelu_tanh", "sigmoid", "softcap", "relu2", "clamped_swiglu"};
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "unknown activation");
  return Activation(found - names.begin());
}

Matrix normalize(Device& device, const Matrix& x, const Norm& norm) {
  require(norm.size == x.columns(), "the norm does not match the width of its input");
  Matrix out(x.rows(), x.columns());
  for_each_row(device, x, [&](int r, int) { norm.apply(device.kernels, x.row(r), out.row(r)); });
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
  for_each_row(device, x, [&](int r, int) {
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
  for_each_row(device, values, [&](int r, int) {
    float* row = out.row(r);
    for (int i = 0; repeats > 1 && i < gates.columns(); ++i) std::fill_n(row + i * repeats, repeats, gates.row(r)[i]);
    device.kernels.gate(values.row(r), repeats > 1 ? row : gates.row(r), out.stride(), activation, row);
  });
  return out;
}

std::vector<Matrix> linear(Device& device, const Matrix& x, std::span<const Weight* const> weights, const Norm* norm,
                           const Matrix* residual, Activation activation, float scale) {
  const Inputs inputs = normed_inputs(device, x, norm, weights);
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
  const Inputs inputs = normed_inputs(device, x, norm, both);
  Matrix out(x.rows(), gate.outputs);
  if (x.rows() == 0) return out;
  device.pool.run(tasks_of(gate), [&](int task, int) {
    inputs.multiply(gate, task, out, {.activation = activation});
    inputs.multiply(up, task, out, {.activation = beside_gate(activation), .multiply = out.row(0)});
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
