// Matmuls, fused with the norm before them and the activation or residual after them.
#pragma once

#include "weight.h"

namespace drafttree {

// An RMS norm or, if `centered`, a layer norm.
struct Norm {
  Norm(std::span<const float> values, float epsilon, bool centered = false, std::span<const float> biases = {});
  void apply(const Kernels& kernels, const float* row, float* out) const;

  int size;
  std::vector<float> weight, bias;  // Padded with zeros. The bias may be empty.
  float epsilon;
  bool centered;
};

Activation parse_activation(const std::string& name);

// residual + scale * activation(norm(x) weight), for each of the weights. `norm` and `residual` may be null.
std::vector<Matrix> linear(Device& device, const Matrix& x, std::span<const Weight* const> weights, const Norm* norm,
                           const Matrix* residual, Activation activation = Activation::none, float scale = 1);

// activation(norm(x) gate) * (norm(x) up)
Matrix gated(Device& device, const Matrix& x, const Weight& gate, const Weight& up, const Norm* norm,
             Activation activation = Activation::silu);

Matrix normalize(Device& device, const Matrix& x, const Norm& norm);

// x * scale + plus, which may be null.
Matrix add(Device& device, const Matrix& x, float scale, const Matrix* plus);

// (x + norm(update)) * scale
Matrix add_normed(Device& device, const Matrix& x, const Matrix& update, const Norm& norm, float scale);

// values * activation(gates). With fewer gates than values, each serves an equal run of them, such as a head.
Matrix gate(Device& device, const Matrix& values, const Matrix& gates, Activation activation);

Matrix take_rows(const Matrix& x, std::span<const int> rows);
Matrix take_columns(const Matrix& x, int first, int count);

}  // namespace drafttree
