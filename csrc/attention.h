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
  const Matrix* bias = nullptr;  // [query head][key's position - query's], around the middle. The ends go on for ever.
};

// Each row's cosines, then its sines.
Matrix rotation(const Layout& layout, std::span<const float> frequencies);

// Without queries it only writes, and without keys and values it only reads. Without `cos_sin`, nothing rotates.
Matrix attend(Device& device, const Matrix* queries, const Matrix* keys, const Matrix* values, const Matrix* cos_sin,
              Cache& cache, const Layout& layout, const Attention& options);

}  // namespace drafttree
