#include "cache.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace drafttree {
namespace {

template <size_t Size>
void copy_strided(std::byte* target, const std::byte* source, size_t source_stride, int count) {
  for (int i = 0; i < count; ++i) std::memcpy(target + i * kPageTokens * Size, source + i * source_stride * Size, Size);
}

// Rounds values to signed bytes, and returns the scale that restores them.
float to_bytes(const float* values, int size, int8_t* out) {
  float peak = 0;
  for (int i = 0; i < size; ++i) peak = std::max(peak, std::abs(values[i]));
  peak = std::min(peak, std::numeric_limits<float>::max());  // A masked slot's scale is multiplied by zero.
  const float inverse = peak > 1e-30f ? 127 / peak : 0;
  // Beside 1.5 * 2^23, a float's low bits are the nearest integer.
  for (int i = 0; i < size; ++i) out[i] = int8_t(std::bit_cast<uint32_t>(values[i] * inverse + 0x1.8p23f));
  return peak / 127;
}

}  // namespace

CacheType parse_cache_type(const std::string& name) {
  constexpr std::array names{"f32", "f16", "int8"};
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "unknown type of cache");
  return CacheType(found - names.begin());
}

Cache::Cache(int layers, int heads, int head_size, CacheType type)
    : layers(layers), heads(heads), head_size(head_size), type(type) {
  require(layers > 0 && heads > 0 && head_size > 0 && std::max({layers, heads, head_size}) <= 1 << 14,
          "a cache needs a positive shape");
}

void Cache::grow(int pages) {
  require(pages <= 1 << 24, "too many cache pages");
  while (this->pages() < pages) pages_.push_back(arena_.take(page_bytes()));
}

Cache::Page Cache::page(int page, int layer, int head) const {
  std::byte* keys = pages_[page].get() + (size_t(layer) * heads + head) * head_bytes();
  std::byte* values = keys + kPageTokens * head_size * item_bytes() + scale_bytes();
  if (type != CacheType::Int8) return {keys, values, nullptr, nullptr};
  return {keys, values, reinterpret_cast<float*>(values - scale_bytes()),
          reinterpret_cast<float*>(keys + head_bytes() - scale_bytes())};
}

// The items of `key` are `stride` items apart.
void Cache::put_key(const Page& page, int offset, const void* key, size_t stride) const {
  const auto copy = item_bytes() == 4 ? copy_strided<4> : item_bytes() == 2 ? copy_strided<2> : copy_strided<1>;
  copy(page.keys + offset * item_bytes(), static_cast<const std::byte*>(key), stride, head_size);
}

void Cache::write(const Kernels& kernels, int slot, int layer, int head, const float* key, const float* value,
                  float* spare) {
  const Page target = page(slot / kPageTokens, layer, head);
  const int offset = slot % kPageTokens;
  const auto convert = [&](const float* values, float* scales) -> const void* {
    if (type == CacheType::F32) return values;
    if (type == CacheType::F16) kernels.to_half(values, value_size(), reinterpret_cast<uint16_t*>(spare));
    if (type == CacheType::Int8) scales[offset] = to_bytes(values, head_size, reinterpret_cast<int8_t*>(spare));
    return spare;
  };
  put_key(target, offset, convert(key, target.key_scales), 1);
  std::memcpy(value_at(target, offset), convert(value, target.value_scales), head_size * item_bytes());
}

void Cache::copy(Device& device, std::span<const int> sources, std::span<const int> targets) {
  require(sources.size() == targets.size(), "each source slot needs one target");
  for (auto slots : {sources, targets}) {
    for (int slot : slots) require(slot >= 0 && slot < pages() * kPageTokens, "a slot is outside the cache");
  }
  device.pool.run(layers, [&](int layer, int) {
    for (int head = 0; head < heads; ++head) {
      for (size_t i = 0; i < sources.size(); ++i) {
        if (sources[i] == targets[i]) continue;
        const Page source = page(sources[i] / kPageTokens, layer, head);
        const Page target = page(targets[i] / kPageTokens, layer, head);
        const int from = sources[i] % kPageTokens, to = targets[i] % kPageTokens;
        put_key(target, to, source.keys + from * item_bytes(), kPageTokens);
        std::memcpy(value_at(target, to), value_at(source, from), head_size * item_bytes());
        if (type != CacheType::Int8) continue;
        target.key_scales[to] = source.key_scales[from];
        target.value_scales[to] = source.value_scales[from];
      }
    }
  });
}

Layout::Layout(std::vector<Span> given) : spans(std::move(given)) {
  std::vector<Row> nodes;
  for (int index = 0; index < int(spans.size()); ++index) {
    Span& span = spans[index];
    const int count = int(span.parents.size());
    const bool query_only = count == 0 && span.committed > 0 && span.query_rows > 0;
    require(span.committed >= 0 && span.query_rows >= 0 && span.query_rows <= (query_only ? 1 << 24 : count),
            "a span's counts are out of range");
    require(size_t(span.committed) + count <= span.pages.size() * kPageTokens, "a span has too few pages");
    for (int page : span.pages) {
      require(page >= 0 && page < 1 << 24, "a page is outside the cache");
      pages_needed = std::max(pages_needed, page + 1);
    }
    nodes.clear();
    has_query_only |= query_only;
    for (int r = 0; query_only && r < span.query_rows; ++r) {
      nodes.push_back({index, span.committed - 1, span.committed - 1, span.committed, r});
    }
    for (int node = 0; node < count; ++node) {
      const int parent = span.parents[node], slot = span.committed + node;
      require(parent >= -1 && parent < node, "parents must come before their children");
      const Row above = parent < 0 ? Row{index, 0, span.committed - 1, span.committed} : nodes[parent];
      const int position = above.position + 1;
      nodes.push_back({index, slot, position, slot == position ? slot + 1 : above.straight, position});
      span.positions.push_back(position);
    }
    rows.insert(rows.end(), nodes.end() - span.query_rows, nodes.end());
  }
}

}  // namespace drafttree
