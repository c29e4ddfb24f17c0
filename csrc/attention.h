// RoPE, the cache write and tree attention, as one op.
#pragma once

#include "cache.h"
#include "linear.h"

namespace drafttree {

// One layer's options.
struct Attention {
  int layer;
  float scale;
  int window;  // How many positions a row sees, its own included; 0 for all.
  const Norm* query_norm;
  const Norm* key_norm;
  // Relative position bias, [query heads][2R + 1]. A score gains bias[head][R + clamp(key position - origin, -R, R)],
  // where `origin` is Layout::Row's.
  const Matrix* bias = nullptr;
  const Norm* value_norm = nullptr;
  const Matrix* sinks = nullptr;  // [1][query heads]: a score that joins the softmax, and has no value.
};

// RoPE's table for a pass, [rows][2 * frequencies + 1]. A row has its cosines and its sines, both times `amplitude`,
// and then a factor for its queries: 1 + growth * ln(1 + floor(position / period)).
Matrix rotation(const Layout& layout, std::span<const float> frequencies, float amplitude = 1, float growth = 0,
                int period = 1);

// Writes `keys` and `values`, [rows][cache heads * head size], to the cache, and then attends over it. `queries` and
// the result are [rows][query heads * head size]. With null queries it only writes, and with null keys and values it
// only reads. RoPE turns the first dimensions of each head, two per frequency. A null `cos_sin` skips it.
Matrix attend(Device& device, const Matrix* queries, const Matrix* keys, const Matrix* values, const Matrix* cos_sin,
              Cache& cache, const Layout& layout, const Attention& options);

}  // namespace drafttree
