// Pages of keys and values, and the description of a pass over them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device.h"

namespace drafttree {

// A page holds kPageTokens slots for every layer and head. Keys are stored [dimension][slot] and values
// [slot][dimension], so that both of attention's products give each output its own lane.
// In int8, a head's keys are followed by a float scale for each slot, and so are its values.
class Cache {
 public:
  Cache(int layers, int heads, int head_size, CacheType type);

  int pages() const { return int(pages_.size()); }
  int value_size() const { return round_up(head_size, kGroup); }
  size_t page_bytes() const { return size_t(layers) * heads * head_bytes(); }
  void grow(int pages);

  // One head's part of one page. The scales are null unless the type is int8.
  struct Page {
    std::byte *keys, *values;
    float *key_scales, *value_scales;
  };
  Page page(int page, int layer, int head) const;

  // Stores one head's key and value, each of `value_size()` floats. `spare` is scratch of that size.
  // A slot is page * kPageTokens + offset.
  void write(const Kernels& kernels, int slot, int layer, int head, const float* key, const float* value, float* spare);

  // Copies slot sources[i] to targets[i], in order, in every layer.
  void copy(Device& device, std::span<const int> sources, std::span<const int> targets);

  const int layers, heads, head_size;
  const CacheType type;

 private:
  size_t item_bytes() const { return type == CacheType::F32 ? 4 : type == CacheType::F16 ? 2 : 1; }
  size_t scale_bytes() const { return type == CacheType::Int8 ? kPageTokens * sizeof(float) : 0; }
  size_t head_bytes() const {
    return kPageTokens * size_t(head_size + value_size()) * item_bytes() + 2 * scale_bytes();
  }
  void put_key(const Page& page, int offset, const void* key, size_t stride) const;
  std::byte* value_at(const Page& page, int offset) const { return page.values + offset * value_size() * item_bytes(); }

  Arena arena_;
  std::vector<std::shared_ptr<std::byte>> pages_;
};

CacheType parse_cache_type(const std::string& name);

// One sequence's part in a pass. Its first `committed` slots are plain text. Tentative nodes follow, parents before
// children, and the last `query_rows` of them are this pass's rows. With 5 committed and parents [-1, 0, 0, 1]:
//
//   slot       5  6  7  8
//   position   5  6  6  7      slot 8 sees slots 0 to 6, and itself
// A span with rows but no nodes is query-only, as in cross-attention: its rows have no slots of their own, and each
// sees all of the committed ones.
struct Span {
  std::vector<int> pages;
  int committed;
  std::vector<int> parents;
  int query_rows;
  std::vector<int> positions = {};  // Of each tentative node. `Layout` fills it in.

  int position(int slot) const { return slot < committed ? slot : positions[slot - committed]; }
  int parent(int slot) const { return committed + parents[slot - committed]; }
  int cache_slot(int slot) const { return pages[slot / kPageTokens] * kPageTokens + slot % kPageTokens; }
};

// The spans of one pass, and where each of its rows lies in them.
struct Layout {
  struct Row {
    int span, slot, position;
    int straight;  // The row sees slots [0, straight), and then only its ancestors.
    int origin;    // The query position for a relative bias: `position`, or a query-only row's index in its span.
  };

  explicit Layout(std::vector<Span> spans);

  std::vector<Span> spans;
  std::vector<Row> rows;
  int pages_needed = 0;
  bool has_query_only = false;
};

}  // namespace drafttree
