#include "bf12.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace drafttree {
namespace {

constexpr int kMagnitudes = 8;
constexpr size_t kSamples = 16384;
constexpr size_t kMostEscapes = kSamples / 128;  // More would cost more time than the smaller size saves.
constexpr Escape kEnd{-1, 0, 0};

// Where inner index `i` of a column lies in an uncompressed block, and within its quad's bytes in a compressed one.
constexpr int value_index(int i, int column, int columns) { return (i / 2 * columns + column) * 2 + i % 2; }
constexpr int byte_index(int i, int column) { return column / 4 * 16 + i % 4 / 2 * 8 + column % 4 * 2 + i % 2; }

}  // namespace

Bf12::Bf12(int least, int panels, int columns) : columns_(columns), escapes_(panels, {kEnd}) {
  for (int code = 0; code < 16; ++code)
    high_bytes_[code] = uint8_t(code / kMagnitudes << 7 | (least + code % kMagnitudes));
}

std::optional<int> Bf12::least_magnitude(std::span<const std::byte> values) {
  std::array<size_t, 128> counts{};
  for (size_t sample = 0; sample < kSamples; ++sample) {
    const size_t index =
        sample * 2654435761u % (values.size() / 2);  // A large prime spreads them over rows and columns.
    ++counts[int(values[2 * index + 1]) & 127];
  }
  size_t most = 0;
  int best = 0;
  for (int least = 0; least + kMagnitudes <= 128; ++least) {
    const size_t covered = std::accumulate(&counts[least], &counts[least] + kMagnitudes, size_t{0});
    if (covered > most) most = covered, best = least;
  }
  if (kSamples - most > kMostEscapes) return std::nullopt;
  return best;
}

void Bf12::compress(const Block& values, int panel, int group, std::byte* block) {
  const uint8_t least = high_bytes_[0];
  const int columns = columns_, count = kGroup * columns, quad_bytes = 4 * columns;
  std::array<uint8_t, kGroup * kPanel> lows, codes, misses;  // In the order of `values`.
  uint8_t any_miss = 0;
  for (int i = 0; i < count; ++i) {  // No branches, so that it is vectorized.
    const uint8_t high = uint8_t(values[i] >> 8), magnitude = uint8_t((high & 127) - least);
    lows[i] = uint8_t(values[i]);
    codes[i] = uint8_t((high >> 4 & 8) | (magnitude & 7));
    any_miss |= misses[i] = magnitude & ~7;
  }
  for (int i = 0; i < kGroup; i += 2) {
    std::byte* quads = block + i / 8 * 3 * quad_bytes;
    for (int column = 0; column < columns; column += 4) {  // Eight bytes lie together in both orders.
      const int from = value_index(i, column, columns), to = byte_index(i, column);
      std::memcpy(quads + i % 8 / 4 * quad_bytes + to, &lows[from], 8);
      if (i % 8 >= 4) continue;
      uint64_t first, second;
      std::memcpy(&first, &codes[from], 8);
      std::memcpy(&second, &codes[value_index(i + 4, column, columns)], 8);
      first |= second << 4;
      std::memcpy(quads + 2 * quad_bytes + to, &first, 8);
    }
  }
  std::vector<Escape>& escapes = escapes_[panel];
  for (int i = 0; any_miss && i < count; ++i) {
    if (misses[i]) escapes.insert(escapes.end() - 1, {group, uint16_t(i), values[i]});
  }
}

void Bf12::expand_column(const std::byte* block, int panel, int group, int column, void* out) const {
  const int quad_bytes = 4 * columns_;
  uint16_t values[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    const std::byte* bytes = block + i / 8 * 3 * quad_bytes + byte_index(i, column);
    const int half = i % 8 / 4, code = int(bytes[2 * quad_bytes]) >> 4 * half & 15;
    values[i] = uint16_t(high_bytes_[code] << 8 | int(bytes[half * quad_bytes]));
  }
  const std::span<const Escape> escapes(escapes_[panel].data(), escapes_[panel].size() - 1);
  for (const Escape& escape : std::ranges::equal_range(escapes, group, {}, &Escape::group)) {
    if (escape.index / 2 % columns_ == column)
      values[escape.index / (2 * columns_) * 2 + escape.index % 2] = escape.value;
  }
  std::memcpy(out, values, sizeof values);
}

}  // namespace drafttree
