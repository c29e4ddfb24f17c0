// Matmuls, fused with the norm before them and the activation or residual after them.
#pragma once

#include "weight.h"

namespace drafttree {

// An RMS norm.
struct Norm {
  Norm(std::span<const float> values, float epsilon);
  void apply(const Kernels& kernels, const float* row, float* out) const;

  int size;
  std::vector<float> weight;  // Padded with zeros.
  float epsilon;
};

// norm(x) times each of the weights. `norm` and `residual` may be null; a residual is added to every result.
std::vector<Matrix> linear(Device& device, const Matrix& x, std::span<const Weight* const> weights, const Norm* norm,
                           const Matrix* residual);

// silu(norm(x) gate) * (norm(x) up)
Matrix gated(Device& device, const Matrix& x, const Weight& gate, const Weight& up, const Norm* norm);

Matrix take_rows(const Matrix& x, std::span<const int> rows);

}  // namespace drafttree
