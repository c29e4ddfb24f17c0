// A row's result has the same bits wherever its keys lie:
//  - A score is one lane's sum over the head's dimensions, and this pass's keys are read back from the cache.
//  - Parents come before children, so slot order is logical order once other nodes are left out. Those get a weight
//    of exactly zero, which leaves a running sum of values unchanged.
//  - The softmax's denominator adds each weight to the lane of its position, not of its slot.
#include "attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace drafttree {
namespace {

constexpr int kQueriesPerTask = 48;  // Enough to amortize reading a page.
static_assert(kPageTokens == kGroup, "a page's weights are one group of a product's left side");

// Consecutive rows of one span, for one KV head and some of its query heads. Query q is row q / query_heads, and query
// head first_query_head + q % query_heads.
struct Task {
  int first_row, rows, head;
  int first_query_head, query_heads;

  int queries() const { return rows * query_heads; }
};

// The bits for slots [begin, end) in the mask of the page that starts at `first`.
uint32_t slots_between(int begin, int end, int first) {
  const auto below = [&](int slot) { return uint32_t((uint64_t{1} << std::clamp(slot - first, 0, kPageTokens)) - 1); };
  return below(end) & ~below(begin);
}

// The arguments of one `attend` call, and the work of its tasks.
struct Pass {
  const Kernels& kernels;
  const Matrix *queries, *keys, *values, *cos_sin;
  Cache& cache;
  const Layout& layout;
  const Attention& options;
  Matrix& out;
  int size = cache.head_size, padded = cache.value_size();
  int rotated = cos_sin ? cos_sin->columns() - 1 : 0;  // The dimensions that RoPE turns.

  // Normalizes, rotates and scales one query or key head. `spare` and `result` hold `padded` floats.
  void prepare(const float* head, const Norm* norm, int row, float scale, float* spare, float* result) const {
    if (norm) {
      std::fill(std::copy_n(head, size, spare), spare + padded, 0.0f);
      norm->apply(kernels, spare, spare);
    }
    const float* source = norm ? spare : head;
    if (cos_sin) kernels.rotate(source, cos_sin->row(row), rotated / 2, scale, result);
    for (int i = rotated; i < size; ++i) result[i] = source[i] * scale;
  }

  float query_scale(int row) const { return cos_sin ? options.scale * cos_sin->row(row)[rotated] : options.scale; }

  // Stores the task's keys and values in the cache.
  void write(const Task& task, float* scratch) const {
    float *key = scratch, *value = key + padded, *spare = value + padded;
    std::fill(key, spare, 0.0f);
    for (int r = task.first_row; r < task.first_row + task.rows; ++r) {
      const int slot = layout.spans[layout.rows[r].span].cache_slot(layout.rows[r].slot);
      prepare(keys->row(r) + task.head * size, options.key_norm, r, 1.0f, spare, key);
      std::copy_n(values->row(r) + task.head * size, size, value);
      if (options.value_norm) options.value_norm->apply(kernels, value, value);
      cache.write(kernels, slot, options.layer, task.head, key, value, spare);
    }
  }

  int first_visible(const Layout::Row& row) const {
    return options.window ? std::max(0, row.position - options.window + 1) : 0;
  }

  // A bit for each slot that the row sees, in the page that starts at slot `first`.
  uint32_t visible_slots(const Layout::Row& row, int first) const {
    const Span& span = layout.spans[row.span];
    const int oldest = first_visible(row);
    uint32_t visible = slots_between(oldest, row.straight, first);
    if (first + kPageTokens <= row.straight) return visible;
    for (int slot = row.slot; slot >= std::max(row.straight, first); slot = span.parent(slot)) {
      if (span.position(slot) >= oldest) visible |= slots_between(slot, slot + 1, first);
    }
    return visible;
  }

  // Adds the relative position bias to a query's scores for slots [first, end).
  void add_bias(const Layout::Row& row, int query_head, int first, int end, float* scores) const {
    const int reach = options.bias->columns() / 2;
    const float* bias = options.bias->row(query_head) + reach;
    for (int slot = first; slot < end; ++slot) {
      scores[slot - first] += bias[std::clamp(layout.spans[row.span].position(slot) - row.origin, -reach, reach)];
    }
  }

  // The slots that some row of the task sees are below this.
  int end_slot(const Task& task) const { return layout.rows[task.first_row + task.rows - 1].slot + 1; }

  size_t scratch_size(const Task& task) const {
    const size_t per_query = 2 * padded + round_up(end_slot(task), kPageTokens) + 2 * kMostLanes + 2;
    return task.queries() * per_query + 3 * padded;
  }
};

// Computes softmax(Q K^T) V for one task: a sweep over its pages of keys, and then one over its pages of values.
class Reader {
 public:
  Reader(const Pass& pass, const Task& task, float* scratch)
      : pass_(pass), kernels_(pass.kernels), task_(task), count_(task.queries()), end_(pass.end_slot(task)) {
    for (int q = 0; q < count_; ++q) {
      begin_ = std::min(begin_, pass.first_visible(row(q)) / kPageTokens * kPageTokens);
      shared_begin_ = std::max(shared_begin_, pass.first_visible(row(q)));
      shared_end_ = std::min(shared_end_, row(q).straight);
    }
    const auto take = [&](size_t floats) { return std::exchange(scratch, scratch + floats); };
    spare_ = take(2 * pass.padded);
    queries_ = take(count_ * pass.padded);
    mixed_ = take(count_ * pass.padded);
    scores_ = take(size_t(count_) * round_up(end_, kPageTokens));
    peaks_ = take(count_ * kMostLanes);
    sums_ = take(count_ * kMostLanes);
    shifts_ = take(count_);
    visible_ = reinterpret_cast<uint32_t*>(take(count_));
  }

  void run() {
    const int lanes = kernels_.lanes;
    for (int q = 0; q < count_; ++q) load_query(q);
    std::fill_n(peaks_, count_ * lanes, -INFINITY);
    for (int first = begin_; first < end_; first += kPageTokens) score_page(first);
    for (int q = 0; q < count_; ++q) shifts_[q] = *std::max_element(peaks_ + q * lanes, peaks_ + (q + 1) * lanes);
    std::fill_n(sums_, count_ * lanes, 0.0f);
    for (int first = begin_; first < end_; first += kPageTokens) mix_page(first);
    for (int q = 0; q < count_; ++q) {
      float* target = pass_.out.row(row_index(q)) + query_head(q) * pass_.size;
      const Matrix* sinks = pass_.options.sinks;
      const float sink = sinks ? std::exp(sinks->row(0)[query_head(q)] - shifts_[q]) : 0.0f;
      const float inverse = 1 / std::accumulate(sums_ + q * lanes, sums_ + (q + 1) * lanes, sink);
      for (int i = 0; i < pass_.size; ++i) target[i] = mixed_[q * pass_.padded + i] * inverse;
    }
  }

 private:
  int row_index(int q) const { return task_.first_row + q / task_.query_heads; }
  int query_head(int q) const { return task_.first_query_head + q % task_.query_heads; }
  const Layout::Row& row(int q) const { return pass_.layout.rows[row_index(q)]; }
  const Span& span() const { return pass_.layout.spans[pass_.layout.rows[task_.first_row].span]; }
  float* scores_at(int first) const { return scores_ + size_t(first) * count_; }
  Cache::Page page_at(int slot) const {
    return pass_.cache.page(span().pages[slot / kPageTokens], pass_.options.layer, task_.head);
  }

  void load_query(int q) {
    float* query = spare_ + pass_.padded;
    const float* given = pass_.queries->row(row_index(q)) + query_head(q) * pass_.size;
    pass_.prepare(given, pass_.options.query_norm, row_index(q), pass_.query_scale(row_index(q)), spare_, query);
    for (int i = 0; i < pass_.size; i += kGroup) std::copy_n(query + i, kGroup, queries_ + i * count_ + q * kGroup);
  }

  void score_page(int first) {
    const Cache::Page page = page_at(first);
    const int next = first + kPageTokens;
    float* scores = scores_at(first);
    kernels_.product({queries_, page.keys, pass_.cache.type, count_, pass_.size, kPageTokens, scores, true,
                      next < end_ ? page_at(next).keys : page_at(begin_).values});
    if (page.key_scales) kernels_.scale_page(scores, count_, page.key_scales);
    for (int q = 0; pass_.options.bias && q < count_; ++q) {
      pass_.add_bias(row(q), query_head(q), first, std::min(next, end_), scores + q * kPageTokens);
    }
    const bool is_shared = first >= shared_begin_ && next <= shared_end_;
    for (int r = 0; !is_shared && r < task_.rows; ++r) {
      const uint32_t visible = pass_.visible_slots(pass_.layout.rows[task_.first_row + r], first);
      std::fill_n(visible_ + r * task_.query_heads, task_.query_heads, visible);
    }
    kernels_.mask_page(scores, count_, is_shared ? nullptr : visible_, peaks_);
  }

  void mix_page(int first) {
    const Cache::Page page = page_at(first);
    const int last = std::min(first + kPageTokens, end_) - 1, lanes = kernels_.lanes;
    float* weights = scores_at(first);
    // If the last slot is at its own position, so are all before it. Otherwise each weight goes to its position's lane
    // by hand, and the kernel's sums are thrown away.
    const bool in_place = span().position(last) == last;
    kernels_.exponentiate_page(weights, count_, shifts_, in_place ? sums_ : peaks_);
    for (int slot = first; !in_place && slot <= last; ++slot) {
      const int lane = span().position(slot) % lanes;
      for (int q = 0; q < count_; ++q) sums_[q * lanes + lane] += weights[q * kPageTokens + slot - first];
    }
    if (page.value_scales) kernels_.scale_page(weights, count_, page.value_scales);
    kernels_.product({weights, page.values, pass_.cache.type, count_, last + 1 - first, pass_.padded, mixed_,
                      first == begin_, last + 1 < end_ ? page_at(last + 1).values : nullptr});
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Task& task_;
  const int count_, end_;                     // The queries, and the end of the slots that they see...
  int begin_ = end_;                          // ...and the start of the first page that they see.
  int shared_begin_ = 0, shared_end_ = end_;  // All of them see these slots.
  float* spare_;
  float* queries_;        // [group][query][kGroup]
  float* mixed_;          // [query][padded]: the weighted sums of values
  float* scores_;         // [page][query][kPageTokens]
  float *peaks_, *sums_;  // [query][lane]: the largest score, and the softmax's denominator
  float* shifts_;         // [query]: the largest score over all lanes
  uint32_t* visible_;     // [query]: the mask of the page in hand
};

// A task reads its pages once for all of its queries, so tasks are cut no finer than the threads need.
std::vector<Task> cut_tasks(const Layout& layout, int heads, int gqa_ratio, int threads) {
  // Where a few (head, span) pairs do not divide evenly among the threads, each is split by query head, then by row.
  const int pairs = heads * int(layout.spans.size());
  const int parts = pairs < 4 * threads ? threads / std::gcd(pairs, threads) : 1;
  const int head_parts = std::min(parts, gqa_ratio), row_parts = (parts + head_parts - 1) / head_parts;
  std::vector<Task> tasks;
  for (int head = 0; head < heads; ++head) {
    for (int part = 0; part < head_parts; ++part) {
      const int skipped = gqa_ratio * part / head_parts, query_heads = gqa_ratio * (part + 1) / head_parts - skipped;
      int first = 0;
      for (const Span& span : layout.spans) {
        const int part_rows = (span.query_rows + row_parts - 1) / row_parts;
        const int rows = std::max(1, std::min(kQueriesPerTask / query_heads, part_rows));
        for (int r = 0; r < span.query_rows; r += rows) {
          tasks.push_back(
              {first + r, std::min(rows, span.query_rows - r), head, head * gqa_ratio + skipped, query_heads});
        }
        first += span.query_rows;
      }
    }
  }
  return tasks;
}

}  // namespace

Matrix rotation(const Layout& layout, std::span<const float> frequencies, float amplitude, float growth, int period) {
  require(period > 0, "the period must be positive");
  const int half = int(frequencies.size());
  Matrix cos_sin(int(layout.rows.size()), 2 * half + 1);
  for (int r = 0; r < cos_sin.rows(); ++r) {
    for (int i = 0; i < half; ++i) {
      const float angle = float(layout.rows[r].position) * frequencies[i];
      cos_sin.row(r)[i] = std::cos(angle) * amplitude;
      cos_sin.row(r)[half + i] = std::sin(angle) * amplitude;
    }
    cos_sin.row(r)[2 * half] = 1 + growth * std::log1p(float(layout.rows[r].position / period));
  }
  return cos_sin;
}

Matrix attend(Device& device, const Matrix* queries, const Matrix* keys, const Matrix* values, const Matrix* cos_sin,
              Cache& cache, const Layout& layout, const Attention& options) {
  const int width = cache.heads * cache.head_size;
  for (const Matrix* matrix : {queries, keys, values, cos_sin}) {
    require(!matrix || matrix->rows() == int(layout.rows.size()), "attention's inputs do not match the layout's rows");
  }
  require(keys ? values && keys->columns() == width && values->columns() == width : !values,
          "the keys and values do not match the cache");
  require(!keys || !layout.has_query_only, "query-only rows have no slots to write to");
  require(!queries || (queries->columns() > 0 && queries->columns() % width == 0),
          "query heads must be a multiple of the cache's heads");
  require(!cos_sin || (cos_sin->columns() - 1 <= cache.head_size && cos_sin->columns() % 2 == 1),
          "the rotation does not match the head size");
  require(!options.bias || (queries && options.bias->rows() == queries->columns() / cache.head_size &&
                            options.bias->columns() % 2 == 1),
          "the bias needs a row for each head, with a middle");
  require(!options.sinks || (queries && options.sinks->rows() == 1 &&
                             options.sinks->columns() == queries->columns() / cache.head_size),
          "each head needs one sink");
  require(options.layer >= 0 && options.layer < cache.layers, "the layer is outside the cache");
  require(layout.pages_needed <= cache.pages(), "a page is outside the cache");
  require(options.window >= 0, "the window must not be negative");
  for (const Norm* norm : {options.query_norm, options.key_norm, options.value_norm}) {
    require(!norm || norm->size == cache.head_size, "a head's norm does not match its size");
  }

  Matrix out(queries ? queries->rows() : 0, queries ? queries->columns() : width);
  const Pass pass{device.kernels, queries, keys, values, cos_sin, cache, layout, options, out};
  const int gqa_ratio = out.columns() / width;  // Query heads per cached head.
  const std::vector<Task> tasks = cut_tasks(layout, cache.heads, gqa_ratio, device.pool.threads());
  size_t scratch = 0;
  for (const Task& task : tasks) scratch = std::max(scratch, pass.scratch_size(task));
  device.reserve_scratch(round_up(scratch, 1 << 16));

  // Writing and reading can be one job if no two tasks share a head and a span, so that none needs another's keys.
  const bool together =
      keys && queries && std::ranges::all_of(tasks, [&](const Task& task) {
        return task.queries() == gqa_ratio * layout.spans[layout.rows[task.first_row].span].query_rows;
      });
  if (keys && !together) {
    device.pool.run(int(tasks.size()), [&](int i, int thread) {
      if (tasks[i].first_query_head % gqa_ratio == 0) pass.write(tasks[i], device.scratch[thread].data<float>());
    });
  }
  if (!queries) return out;
  device.pool.run(int(tasks.size()), [&](int i, int thread) {
    if (together) pass.write(tasks[i], device.scratch[thread].data<float>());
    Reader(pass, tasks[i], device.scratch[thread].data<float>()).run();
  });
  return out;
}

}  // namespace drafttree
