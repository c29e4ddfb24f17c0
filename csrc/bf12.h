// Lossless compression of bf16 weights to 12 bits.
//
// A bf16's high byte is its sign and the top seven bits of its exponent. In a trained matrix, all but about one weight
// in 8,000 has one of 16 high bytes: eight neighbouring magnitudes, with either sign. A weight keeps its low byte, and
// a four-bit code for the high one. The others are escapes, which the kernel patches in before it multiplies.
//
// A block holds its inner indices eight at a time: the low bytes of two quads, and then their codes, with the first
// quad's in the low nibbles. Each 16 bytes of a quad serve four columns: their first pairs, then their second pairs.
// So interleaving low and high bytes gives the vectors of an uncompressed block.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "kernels.h"

namespace drafttree {

class Bf12 {
 public:
  static constexpr int kColumnBlockBytes = kGroup * 3 / 2;
  using Block = std::array<uint16_t, kGroup * kPanel>;  // Uncompressed: [pair][column][2]

  // The least of the eight magnitudes that cover most of a sample of these values. None if too many would escape.
  static std::optional<int> least_magnitude(std::span<const std::byte> values);

  // For a matrix of this many panels, each `columns` wide.
  Bf12(int least_magnitude, int panels, int columns);

  // A panel's blocks must come in order. Different panels may be compressed at the same time.
  void compress(const Block& values, int panel, int group, std::byte* block);

  // Writes a column's kGroup values.
  void expand_column(const std::byte* block, int panel, int group, int column, void* out) const;

  const uint8_t* high_bytes() const { return high_bytes_.data(); }
  const Escape* escapes(int panel) const { return escapes_[panel].data(); }

 private:
  int columns_;
  std::array<uint8_t, 16> high_bytes_;
  std::vector<std::vector<Escape>> escapes_;  // By panel.
};

}  // namespace drafttree
