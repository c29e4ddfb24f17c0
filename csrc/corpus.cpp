#include "corpus.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <numeric>
#include <vector>

#include "memory.h"

namespace drafttree {
namespace {

constexpr size_t kTokenBytes = 4;
constexpr int kBreak = -1;

// Reads the reversed text by the positions of the original.
struct Text {
  const uint8_t* backwards;
  int length;

  // The bytes of the tokens before `position`, nearest first.
  const uint8_t* before(int position) const { return backwards + kTokenBytes * size_t(length - position); }

  // Position -1 holds a break.
  int token(int position) const {
    const uint8_t* bytes = before(position + 1);
    return int(uint32_t{bytes[0]} << 24 | uint32_t{bytes[1]} << 16 | uint32_t{bytes[2]} << 8 | bytes[3]);
  }
};

// A counting sort by the one token before each position. Returns where in `order` each bucket ends.
std::vector<int> fill_buckets(const Text& text, std::span<int> order) {
  int highest = 0;
  for (int position = -1; position < text.length; ++position) {
    require(text.token(position) >= kBreak, "a token id is negative");
    highest = std::max(highest, text.token(position));
  }
  require(highest < 1 << 28, "a token id is too large");
  const auto bucket = [&](int position) {
    const int previous = text.token(position - 1);
    return previous == kBreak ? highest + 1 : previous;
  };

  std::vector<int> next(highest + 2);
  for (int position = 0; position < text.length; ++position) {
    if (text.token(position) != kBreak) ++next[bucket(position)];
  }
  require(std::accumulate(next.begin(), next.end(), size_t{0}) == order.size(), "each token needs one place");
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (int position = 0; position < text.length; ++position) {
    if (text.token(position) != kBreak) order[next[bucket(position)]++] = position;
  }
  return next;
}

}  // namespace

void sort_contexts(std::span<const uint8_t> backwards, int context, std::span<int> order) {
  const size_t slots = backwards.size() / kTokenBytes;
  require(context > 0 && slots >= size_t(context) && slots < INT_MAX, "the text is too short or too long");
  const Text text{backwards.data(), int(slots) - context};
  const auto comes_first = [&](int a, int b) {
    const int difference = std::memcmp(text.before(a), text.before(b), kTokenBytes * context);
    return difference == 0 ? a < b : difference < 0;
  };
  int start = 0;
  for (int end : fill_buckets(text, order)) {
    const auto bucket = order.subspan(start, end - start);
    // In text that repeats itself, whole buckets tie, and are in order already.
    if (!std::is_sorted(bucket.begin(), bucket.end(), comes_first))
      std::sort(bucket.begin(), bucket.end(), comes_first);
    start = end;
  }
}

}  // namespace drafttree
