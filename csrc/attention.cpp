// A row's result has the same bits wherever its keys lie:
//  - A score is one lane's sum over the head's dimensions, and this pass's keys are read back from the cache.
//  - Parents come before children, so slot order is logical order once other nodes are left out. Those get a weight
//    of exactly zero, which leaves a running sum of values unchanged.
//  - The softmax's denominator adds each weight to the lane of its position, not of its slot.
#include "attention.h"

#include <algorithm>
#include <cmath>

namespace drafttree {
namespace {

// Enough to amortize reading a page, and few enough for their scores to stay in the CPU's cache.
constexpr int kQueriesPerTask = 48;
constexpr int kMostLanes = 16;

// Consecutive rows of one span, for one KV head and all of its query heads.
struct Task {
  int first_row, rows, head;
};

// The arguments of one `attend` call, and the work of its tasks.
struct Pass {
  const Kernels& kernels;
  const Matrix *queries, *keys, *values, *cos_sin;
  Cache& cache;
  const Layout& layout;
  const Attention& options;
  Matrix& out;
  int size = cache.head_size, padded = cache.value_size();
  int gqa_ratio = queries ? queries->columns() / (cache.heads * size) : 1;  // Query heads per cached head.

  // Normalizes, rotates and scales one query or key head. `spare` and `result` hold `padded` floats.
  void prepare(const float* head, const Norm* norm, int row, float scale, float* spare, float* result) const {
    if (norm) {
      std::fill(std::copy_n(head, size, spare), spare + padded, 0.0f);
      norm->apply(kernels, spare, spare);
    }
    const float* source = norm ? spare : head;
    if (cos_sin) return kernels.rotate(source, cos_sin->row(row), size / 2, scale, result);
    for (int i = 0; i < size; ++i) result[i] = source[i] * scale;
  }

  // Stores the task's keys and values in the cache.
  void write(const Task& task, float* scratch) const {
    float *key = scratch, *value = key + padded, *spare = value + padded;
    std::fill(key, spare, 0.0f);
    for (int r = task.first_row; r < task.first_row + task.rows; ++r) {
      const int slot = layout.spans[layout.rows[r].span].cache_slot(layout.rows[r].slot);
      prepare(keys->row(r) + task.head * size, options.key_norm, r, 1.0f, spare, key);
      std::copy_n(values->row(r) + task.head * size, size, value);
      if (cache.half) {
        auto* halves = reinterpret_cast<uint16_t*>(spare);
        kernels.to_half(key, 2 * padded, halves);
        cache.write(slot, options.layer, task.head, halves, halves + padded);
      } else {
        cache.write(slot, options.layer, task.head, key, value);
      }
    }
  }

  int first_visible(const Layout::Row& row) const {
    return options.window ? std::max(0, row.position - options.window + 1) : 0;
  }

  // Turns the scores of slots [begin, end) into weights, and returns their sum. Masked slots get zero.
  // `path` is scratch: path[i] becomes the slot of the row's ancestor i positions back, as far as the straight prefix.
  float softmax(const Layout::Row& row, int head, float* scores, int begin, int end, int* path) const {
    const Span& span = layout.spans[row.span];
    const int first = first_visible(row), straight = std::max(row.straight, first);
    int ancestors = 0, hidden_from = end;
    for (int slot = row.slot; row.position - ancestors >= straight; slot = span.parent(slot)) {
      std::fill(scores + slot + 1, scores + hidden_from, -INFINITY);
      hidden_from = slot;
      path[ancestors++] = slot;
    }
    std::fill(scores + straight, scores + hidden_from, -INFINITY);
    std::fill(scores + begin, scores + first, -INFINITY);
    if (options.bias) {
      const int reach = options.bias->columns() / 2;
      const float* bias = options.bias->row(head) + reach;
      for (int position = first; position <= row.position; ++position) {
        scores[position < straight ? position : path[row.position - position]] +=
            bias[std::clamp(position - row.origin, -reach, reach)];
      }
    }
    float* range = scores + begin;
    kernels.exponentiate(range, end - begin, kernels.maximum(range, end - begin), 1.0f, range);

    float sums[kMostLanes];
    int position = straight / kernels.lanes * kernels.lanes;
    kernels.lane_sums(range, position - begin, sums);
    for (; position <= row.position; ++position) {
      sums[position & (kernels.lanes - 1)] += scores[position < straight ? position : path[row.position - position]];
    }
    float total = 0;
    for (int lane = 0; lane < kernels.lanes; ++lane) total += sums[lane];
    return total;
  }

  // The 16 keeps rows of scores from mapping to the same sets of the CPU's cache.
  static size_t score_stride(int slots) { return round_up(slots, kPageTokens) + 16; }

  size_t scratch_size(const Task& task) const {
    const int slots = layout.rows[task.first_row + task.rows - 1].slot + 1;
    return size_t(task.rows) * gqa_ratio * (2 * padded + score_stride(slots) + 1) + 3 * padded + slots;
  }

  // Computes softmax(Q K^T) V for the task's queries, a page at a time.
  void read(const Task& task, float* scratch) const {
    const Layout::Row* rows = &layout.rows[task.first_row];
    const Span& span = layout.spans[rows->span];
    const int count = task.rows * gqa_ratio, slots = rows[task.rows - 1].slot + 1, end = round_up(slots, kPageTokens);
    const size_t stride = score_stride(slots);
    float *query = scratch, *mixed = query + count * padded, *spare = mixed + count * padded;
    float *scores = spare + padded, *totals = scores + count * stride;
    int begin = slots;
    for (int r = 0; r < task.rows; ++r) begin = std::min(begin, first_visible(rows[r]) / kPageTokens * kPageTokens);

    const auto column = [&](int q) { return (task.head * gqa_ratio + q % gqa_ratio) * size; };
    const auto keys_at = [&](int slot) { return cache.keys(span.pages[slot / kPageTokens], options.layer, task.head); };
    const auto values_at = [&](int slot) {
      return cache.values(span.pages[slot / kPageTokens], options.layer, task.head);
    };
    for (int q = 0; q < count; ++q) {
      const int r = task.first_row + q / gqa_ratio;
      prepare(queries->row(r) + column(q), options.query_norm, r, options.scale, spare, query + q * padded);
    }
    for (int slot = begin; slot < end; slot += kPageTokens) {
      const std::byte* next = slot + kPageTokens < end ? keys_at(slot + kPageTokens) : values_at(begin);
      kernels.product({query, size_t(padded), keys_at(slot), cache.half, count, size, kPageTokens, scores + slot,
                       stride, true, next});
    }
    for (int q = 0; q < count; ++q) {
      totals[q] = softmax(rows[q / gqa_ratio], task.head * gqa_ratio + q % gqa_ratio, scores + q * stride, begin, end,
                          reinterpret_cast<int*>(totals + count));
    }
    for (int slot = begin; slot < end; slot += kPageTokens) {
      kernels.product({scores + slot, stride, values_at(slot), cache.half, count, std::min(kPageTokens, slots - slot),
                       padded, mixed, size_t(padded), slot == begin, values_at(std::min(slot + kPageTokens, end - 1))});
    }
    for (int q = 0; q < count; ++q) {
      float* target = out.row(task.first_row + q / gqa_ratio) + column(q);
      const float inverse = 1 / totals[q];
      for (int i = 0; i < size; ++i) target[i] = mixed[q * padded + i] * inverse;
    }
  }
};

std::vector<Task> cut_tasks(const Layout& layout, int heads, int gqa_ratio, int threads) {
  std::vector<Task> tasks;
  const int busy = heads * int(layout.spans.size());
  // When a few (head, span) pairs do not divide evenly among the threads, their rows are split too.
  const int splits = busy % threads && busy < 4 * threads ? threads : 1;
  for (int head = 0; head < heads; ++head) {
    int first = 0;
    for (const Span& span : layout.spans) {
      const int rows = std::max(1, std::min(kQueriesPerTask / gqa_ratio, (span.query_rows + splits - 1) / splits));
      for (int r = 0; r < span.query_rows; r += rows)
        tasks.push_back({first + r, std::min(rows, span.query_rows - r), head});
      first += span.query_rows;
    }
  }
  return tasks;
}

}  // namespace

Matrix rotation(const Layout& layout, std::span<const float> frequencies) {
  const int half = int(frequencies.size());
  Matrix cos_sin(int(layout.rows.size()), 2 * half);
  for (int r = 0; r < cos_sin.rows(); ++r) {
    for (int i = 0; i < half; ++i) {
      const float angle = float(layout.rows[r].position) * frequencies[i];
      cos_sin.row(r)[i] = std::cos(angle);
      cos_sin.row(r)[half + i] = std::sin(angle);
    }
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
  require(!cos_sin || (cos_sin->columns() == cache.head_size && cache.head_size % 2 == 0),
          "the rotation does not match the head size");
  require(!options.bias || (queries && options.bias->rows() == queries->columns() / cache.head_size &&
                            options.bias->columns() % 2 == 1),
          "the bias needs a row for each head, with a middle");
  require(options.layer >= 0 && options.layer < cache.layers, "the layer is outside the cache");
  require(layout.pages_needed <= cache.pages(), "a page is outside the cache");
  require(options.window >= 0, "the window must not be negative");
  for (const Norm* norm : {options.query_norm, options.key_norm}) {
    require(!norm || norm->size == cache.head_size, "a head's norm does not match its size");
  }

  Matrix out(queries ? queries->rows() : 0, queries ? queries->columns() : width);
  const Pass pass{device.kernels, queries, keys, values, cos_sin, cache, layout, options, out};
  const std::vector<Task> tasks = cut_tasks(layout, cache.heads, pass.gqa_ratio, device.pool.threads());
  size_t scratch = 0;
  for (const Task& task : tasks) scratch = std::max(scratch, pass.scratch_size(task));
  device.reserve_scratch(round_up(scratch, 1 << 16));

  // Writing and reading can be one job if each task holds all of its span's rows, and so needs no other task's keys.
  const bool together = keys && queries && std::all_of(tasks.begin(), tasks.end(), [&](const Task& task) {
                          return task.rows == layout.spans[layout.rows[task.first_row].span].query_rows;
                        });
  if (keys && !together) {
    device.pool.run(int(tasks.size()),
                    [&](int i, int thread) { pass.write(tasks[i], device.scratch[thread].data<float>()); });
  }
  if (!queries) return out;
  device.pool.run(int(tasks.size()), [&](int i, int thread) {
    if (together) pass.write(tasks[i], device.scratch[thread].data<float>());
    pass.read(tasks[i], device.scratch[thread].data<float>());
  });
  return out;
}

}  // namespace drafttree
