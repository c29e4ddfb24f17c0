// A weight matrix, repacked once for the kernels.
// Outputs are cut into panels of Matmul::panel_columns, and a panel's inputs into blocks of one group. A block holds
// one column block (`column_block.h`) per output, interleaved piece by piece, so that one vector load serves one output
// per lane. Block i lies in stream i % streams, one of several far-apart regions: some processors read several
// sequential streams faster than one. A K-quant's superblock scales follow the streams, interleaved in the same way.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bf12.h"
#include "device.h"

namespace drafttree {

struct Weight {
  // Describes a weight that has no data yet. `layout.bf12` counts only for bf16.
  Weight(const Kernels& kernels, Format format, int outputs, int inputs, WeightLayout layout);

  int groups() const { return round_up(inputs, kGroup) / kGroup; }
  int panels() const { return round_up(outputs, kPanel) / panel_columns; }
  size_t bytes() const { return layout.streams * stream_bytes + panels() * superblock_bytes; }
  std::byte* superblock(int panel) const {
    return data.get() + layout.streams * stream_bytes + panel * superblock_bytes;
  }
  std::byte* block(int panel, int group) const {
    const size_t index = size_t(panel) * groups() + group;
    return data.get() + index % layout.streams * stream_bytes + index / layout.streams * block_bytes;
  }

  Format format;
  int outputs, inputs;
  int panel_columns;
  WeightLayout layout;
  size_t block_bytes, stream_bytes;
  size_t superblock_bytes;  // Per panel.
  std::shared_ptr<std::byte> data;
  std::optional<Bf12> bf12;  // If `layout.bf12`.
  float factor = 1;          // Multiplies every value.
  std::vector<float> bias;   // Empty, or padded like the outputs.
};

Format parse_format(const std::string& name);

// An [outputs][inputs] matrix as a file holds it.
struct Source {
  std::span<const std::byte> bytes;
  Format format;
  int outputs, inputs;
  float factor = 1;                      // Multiplies every value, as a tensor in FP8 or NVFP4 has it.
  std::span<const std::byte> grid = {};  // A grid format's codebook: see `grid_blocks.h`.
};

// The memory that 256 values of a format take once they are packed.
size_t held_bytes(Format format);

// Repacks a matrix for the device's kernels.
// `format` is the source's own, which keeps its values exactly, or one to quantize to.
Weight pack_weight(Device& device, const Source& source, Format format, std::span<const float> bias,
                   WeightLayout layout = {});

// Dequantizes to [outputs][inputs] floats.
Matrix decode(const Source& source);

// The given rows of the original matrix: an embedding lookup. A tied output head needs no second copy.
Matrix embed(const Weight& weight, std::span<const int> ids);

// The given rows, as a weight of their own in the same format.
Weight subset(Device& device, const Weight& weight, std::span<const int> ids);

}  // namespace drafttree
