// Activations in the form that matmul kernels read, and the calls of those kernels.
#pragma once

#include "weight.h"

namespace drafttree {

// Runs the tasks on the pool, if this many activations repay waking it.
template <class Body>
void run_over(Device& device, int64_t values, int tasks, const Body& body) {
  constexpr int kValuesWorthThreads = 4096;
  if (values >= kValuesWorthThreads) return device.pool.run(tasks, body);
  for (int task = 0; task < tasks; ++task) body(task, 0);
}

// A task of a matmul takes kPanel columns, which are one panel or several.
inline int tasks_of(const Weight& weight) { return round_up(weight.outputs, kPanel) / kPanel; }

// What a gated MLP does to its up projection, beside a gate with this activation.
inline Activation beside_gate(Activation gate) {
  return gate == Activation::clamped_swiglu ? Activation::clamped_plus_one : Activation::none;
}

// Rows of a matrix, gathered into batches that each meet their own weights. A row may be in several.
struct RowBatches {
  std::vector<int> starts;  // Where each batch begins among the gathered rows, and then their end.
  std::vector<int> rows;    // The matrix's row for each gathered one. Empty is all of them, in order.
};

// The activations of one op, cut into tiles of nearly equal numbers of rows, and encoded for each format of weight.
// They lie in the device's buffers, so the next `Inputs` replaces them.
class Inputs {
 public:
  Inputs(Device& device, const Matrix& x, std::span<const Weight* const> weights, const RowBatches& batches);
  Inputs(Device& device, const Matrix& x, std::span<const Weight* const> weights)
      : Inputs(device, x, weights, {{0, x.rows()}, {}}) {}

  // Computes one task's columns of `out`, for the rows of one batch. `out` has a row for each gathered one.
  // `epilogue` points at column 0 of row 0.
  void multiply(const Weight& weight, int task, Matrix& out, const Epilogue& epilogue, int batch = 0) const;

 private:
  void encode(Format format, const Matrix& x, std::span<const int> rows);
  void multiply_tile(const Weight& weight, int panel, int tile, Matrix& out, const Epilogue& epilogue) const;

  Device& device_;
  std::vector<int> first_tiles_;  // Of each batch, and then the end of the tiles.
  std::vector<int> first_rows_;   // Of each tile, and then the end of the rows.
};

}  // namespace drafttree
