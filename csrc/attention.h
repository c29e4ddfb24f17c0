// RoPE, the cache write and tree attention, as one op.
#pragma once

#include "cache.h"
#include "linear.h"

namespace drafttree {

struct Attention {
  int layer;
  float scale;
  int window;  // How many positions a row sees, its own included; 0 for all.
  const Norm* query_norm;
  const Norm* key_norm;
};

// Each row's cosines, then its sines.
Matrix rotation(const Layout& layout, std::span<const float> frequencies);

Matrix attend(Device& device, const Matrix& queries, const Matrix& keys, const Matrix& values, const Matrix& turns,
              Cache& cache, const Layout& layout, const Attention& options);

}  // namespace drafttree
