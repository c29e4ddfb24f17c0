// A mixture of experts: routing, and the chosen experts' MLPs, as one op.
#pragma once

#include "weight.h"

namespace drafttree {

// How a row's router logits choose its experts and weigh them. See `Routing` in `backends/ops.py`.
struct Routing {
  int active;
  bool sigmoid, normalized;
  std::vector<float> selection_bias, scales;  // One for each expert.
};

// The experts of one layer. All have one shape, and each of the three projections has one format.
struct Experts {
  Experts(std::vector<Weight> gates, std::vector<Weight> ups, std::vector<Weight> downs, Activation activation,
          Routing routing);
  int count() const { return int(ups.size()); }

  std::vector<Weight> gates, ups, downs;  // `gates` may be empty.
  Activation activation;
  Routing routing;
  int64_t reads = 0;  // The experts that ops have read so far. One that several rows of an op share counts once.
};

// residual + the weighted sum of each row's experts. `logits` are the router's, and `residual` may be null.
Matrix mix_experts(Device& device, const Matrix& x, const Matrix& logits, Experts& experts, const Matrix* residual);

}  // namespace drafttree
