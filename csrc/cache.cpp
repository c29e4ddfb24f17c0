#include "cache.h"

#include <algorithm>
#include <cstring>

namespace drafttree {
namespace {

template <size_t Size>
void copy_strided(std::byte* target, const std::byte* source, size_t source_stride, int count) {
  for (int i = 0; i < count; ++i) std::memcpy(target + i * kPageTokens * Size, source + i * source_stride * Size, Size);
}

}  // namespace

Cache::Cache(int layers, int heads, int head_size, bool half)
    : layers(layers), heads(heads), head_size(head_size), half(half) {
  require(layers > 0 && heads > 0 && head_size > 0 && std::max({layers, heads, head_size}) <= 1 << 14,
          "a cache needs a positive shape");
}

void Cache::grow(int pages) {
  require(pages <= 1 << 24, "too many cache pages");
  while (this->pages() < pages) pages_.push_back(arena_.take(page_bytes()));
}

void Cache::put(int slot, int layer, int head, const std::byte* key, size_t key_stride, const void* value) {
  const int page = slot / kPageTokens, offset = slot % kPageTokens;
  (half ? copy_strided<2> : copy_strided<4>)(keys(page, layer, head) + offset * item_bytes(), key, key_stride,
                                             head_size);
  std::memcpy(values(page, layer, head) + offset * value_size() * item_bytes(), value, head_size * item_bytes());
}

void Cache::write(int slot, int layer, int head, const void* key, const void* value) {
  put(slot, layer, head, static_cast<const std::byte*>(key), 1, value);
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
        const int page = sources[i] / kPageTokens, offset = sources[i] % kPageTokens;
        put(targets[i], layer, head, keys(page, layer, head) + offset * item_bytes(), kPageTokens,
            values(page, layer, head) + offset * value_size() * item_bytes());
      }
    }
  });
}

Layout::Layout(std::vector<Span> given) : spans(std::move(given)) {
  std::vector<Row> nodes;
  for (int index = 0; index < int(spans.size()); ++index) {
    const Span& span = spans[index];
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
    }
    rows.insert(rows.end(), nodes.end() - span.query_rows, nodes.end());
  }
}

}  // namespace drafttree
