// A weight matrix, repacked once for the kernels.
//
// Outputs are cut into panels of Kernels::panel_columns, and a panel's inputs into blocks of one group. Blocks are
// dealt in turn to kStreams far-apart regions: Zen 3 reads four sequential streams 10 to 30% faster than one. Within a
// block the columns are interleaved in small units, so that one vector load serves one output per lane:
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
  size_t block_bytes;
  std::shared_ptr<std::byte> data;
  std::vector<float> bias;  // Empty, or padded like the outputs.

  int groups() const { return round_up(inputs, kGroup) / kGroup; }
  int panels() const { return round_up(outputs, kGroup) / panel_columns; }
  size_t stream_bytes() const { return round_up((size_t(panels()) * groups() / kStreams + 1) * block_bytes, 64); }
  size_t bytes() const { return kStreams * stream_bytes(); }
  std::byte* block(int panel, int group) const {
    const size_t index = size_t(panel) * groups() + group;
    return data.get() + index % kStreams * stream_bytes() + index / kStreams * block_bytes;
  }
};

Format parse_format(const std::string& name);

// `source` holds [outputs][inputs] values of the float format `stored`. `format` is the same one, or a quantized one.
Weight pack_weight(Device& device, std::span<const std::byte> source, Format stored, int outputs, int inputs,
                   Format format, std::span<const float> bias);

// The given rows of the original matrix: an embedding lookup. A tied output head needs no second copy.
Matrix embed(const Weight& weight, std::span<const int> ids);

// The given rows, as a weight of their own in the same format.
Weight subset(const Weight& weight, std::span<const int> ids);

}  // namespace drafttree
