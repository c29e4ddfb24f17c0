// A weight matrix, repacked once for the kernels.
// Outputs are cut into panels of Kernels::panel_columns, and a panel's inputs into blocks of one group. A block holds
// one column block (`ggml_blocks.h`) per output, interleaved piece by piece, so that one vector load serves one output
// per lane. Block i lies in stream i % kStreams, one of several far-apart regions: Zen 3 reads four sequential streams
// 10 to 30% faster than one. A K-quant's superblock scales follow the streams, interleaved in the same way.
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
  size_t superblock_bytes;  // Per panel.
  std::shared_ptr<std::byte> data;
  std::vector<float> bias;  // Empty, or padded like the outputs.

  int groups() const { return round_up(inputs, kGroup) / kGroup; }
  int panels() const { return round_up(outputs, kGroup) / panel_columns; }
  size_t stream_bytes() const { return round_up((size_t(panels()) * groups() / kStreams + 1) * block_bytes, 64); }
  size_t bytes() const { return kStreams * stream_bytes() + panels() * superblock_bytes; }
  std::byte* superblock(int panel) const { return data.get() + kStreams * stream_bytes() + panel * superblock_bytes; }
  std::byte* block(int panel, int group) const {
    const size_t index = size_t(panel) * groups() + group;
    return data.get() + index % kStreams * stream_bytes() + index / kStreams * block_bytes;
  }
};

Format parse_format(const std::string& name);

// An [outputs][inputs] matrix as a file holds it.
struct Source {
  std::span<const std::byte> bytes;
  Format format;
  int outputs, inputs;
};

// Repacks a matrix for the device's kernels.
// `format` is the source's own, which keeps its values exactly, or one to quantize to.
Weight pack_weight(Device& device, const Source& source, Format format, std::span<const float> bias);

// Dequantizes to [outputs][inputs] floats.
Matrix decode(const Source& source);

// The given rows of the original matrix: an embedding lookup. A tied output head needs no second copy.
Matrix embed(const Weight& weight, std::span<const int> ids);

// The given rows, as a weight of their own in the same format.
Weight subset(const Weight& weight, std::span<const int> ids);

}  // namespace drafttree
