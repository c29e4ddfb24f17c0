// A weight matrix, repacked once for the kernels.
//
// Outputs are cut into panels of Kernels::panel_columns. A panel is contiguous along the inner dimension, and within
// it the columns are interleaved in small units, so that one vector load serves one output per lane:
//
//   F32, F16   one value per unit
//   BF16       two consecutive values per unit
//   Int8       per group of 32: eight units of four bytes (the level plus 128), then one fp16 scale
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device.h"

namespace drafttree {

struct Weight {
  Format format;
  int outputs, inputs;
  int panel_columns;
  size_t panel_bytes;
  std::shared_ptr<std::byte> data;
  std::vector<float> bias;  // Empty, or padded like the outputs.

  int groups() const { return round_up(inputs, kGroup) / kGroup; }
  int panels() const { return round_up(outputs, kGroup) / panel_columns; }
  size_t bytes() const { return panels() * panel_bytes; }
  std::byte* panel(int index) const { return data.get() + index * panel_bytes; }
};

Format parse_format(const std::string& name);

// `source` holds [outputs][inputs] values of the float format `stored`. `format` is the same one, or a quantized one.
Weight pack_weight(Device& device, std::span<const std::byte> source, Format stored, int outputs, int inputs,
                   Format format, std::span<const float> bias);

// The given rows of the original matrix: an embedding lookup. A tied output head needs no second copy.
Matrix embed(const Weight& weight, std::span<const int> ids);

}  // namespace drafttree
