#include "sampling.h"

#include <algorithm>
#include <cmath>

namespace drafttree {
namespace {

constexpr float kNoiseRange = 25.5f;  // More than the largest Gumbel noise minus the smallest.
constexpr float kColdest = 1e-30f;

void check_ids(std::span<const int> ids, int vocabulary) {
  unsigned outside = 0;  // No early exit, so that the loop is vectorized.
  for (int id : ids) outside |= unsigned(id) >= unsigned(vocabulary);
  require(!outside, "a token id is outside the vocabulary");
}

// A working copy of one row, with -inf for the tokens that are ruled out.
class Scores {
 public:
  Scores(Device& device, const Matrix& logits, int row, int vocabulary) : kernels_(device.kernels) {
    require(row >= 0 && row < logits.rows(), "the row is outside the logits");
    require(vocabulary > 0 && vocabulary <= 1 << 28, "the vocabulary must not be empty");
    size = round_up(vocabulary, kGroup);
    values = device.scratch[0].reserve<float>(2 * size_t(size));
    weights = values + size;
    std::fill(std::copy_n(logits.row(row), std::min(vocabulary, logits.columns()), values), values + size, -INFINITY);
  }

  Scores(Device& device, const Matrix& logits, int row, const Rule& rule)
      : Scores(device, logits, row, rule.vocabulary) {
    require(rule.biased.size() == rule.biases.size() && rule.shared.biased.size() == rule.shared.biases.size(),
            "each biased token needs one bias");
    require(rule.temperature >= 0 && rule.top_k >= 0, "temperature and top_k must not be negative");
    for (const auto* ids : {&rule.repeated, &rule.biased, &rule.shared.repeated, &rule.shared.biased}) {
      check_ids(*ids, rule.vocabulary);
    }
    penalize(rule.shared.repeated, rule.repetition_penalty);
    penalize(rule.repeated, rule.repetition_penalty);
    add_biases(rule);
    if (!rule.allowed.empty()) mask(rule.allowed);
    if (rule.temperature > 0) filter(rule);
  }

  float peak() const { return kernels_.maximum(values, size); }

  // Fills `weights` with exp((value - peak) / temperature), and returns their sum.
  float weigh(float temperature) {
    return kernels_.exponentiate(values, size, peak(), 1 / std::max(temperature, kColdest), weights);
  }

  std::vector<int> best(int count) const {
    std::vector<int> heap;  // The worst of the best is in front.
    const auto order = [this](int a, int b) { return better(a, b); };
    float threshold = -INFINITY;
    for (int id = 0; count > 0 && (id = kernels_.find_above(values, id, size, threshold)) < size; ++id) {
      if (int(heap.size()) == count) {
        std::pop_heap(heap.begin(), heap.end(), order);
        heap.pop_back();
      }
      heap.push_back(id);
      std::push_heap(heap.begin(), heap.end(), order);
      if (int(heap.size()) == count) threshold = values[heap.front()];
    }
    std::sort_heap(heap.begin(), heap.end(), order);
    return heap;
  }

  int size;
  float *values, *weights;

 private:
  bool better(int a, int b) const { return values[a] > values[b] || (values[a] == values[b] && a < b); }

  void penalize(const std::vector<int>& ids, float penalty) {
    for (int id : ids) {
      // Chosen by index: the signs are as good as random, so a branch would often be mispredicted.
      const float penalized[] = {values[id] * penalty, values[id] / penalty};
      values[id] = penalized[values[id] > 0];
    }
  }

  // Each token gets one addition. Adding a shared bias and then a correction would round twice.
  void add_biases(const Rule& rule) {
    std::vector<float> own(rule.biased.size());
    for (size_t i = 0; i < own.size(); ++i) own[i] = values[rule.biased[i]] + rule.biases[i];
    for (size_t i = 0; i < rule.shared.biased.size(); ++i) values[rule.shared.biased[i]] += rule.shared.biases[i];
    for (size_t i = 0; i < own.size(); ++i) values[rule.biased[i]] = own[i];
  }

  void keep(const std::vector<int>& ids) {
    for (size_t i = 0; i < ids.size(); ++i) weights[i] = values[ids[i]];
    std::fill_n(values, size, -INFINITY);
    for (size_t i = 0; i < ids.size(); ++i) values[ids[i]] = weights[i];
  }

  void mask(const std::vector<uint32_t>& allowed) {
    for (int first = 0; first < size; first += 32) {
      const uint32_t bits = size_t(first / 32) < allowed.size() ? allowed[first / 32] : 0;
      if (bits == ~0u) continue;
      for (int id = first; id < std::min(size, first + 32); ++id) {
        if (!(bits >> (id - first) & 1)) values[id] = -INFINITY;
      }
    }
  }

  std::vector<int> nucleus(float temperature, float top_p) {
    const double total = weigh(temperature);
    // The tokens under this weight hold less than 1 - top_p between them, so only the others need sorting.
    const float least = float(0.5 * (1 - top_p) * total / size);
    std::vector<int> ids;
    for (int id = 0; (id = kernels_.find_above(weights, id, size, least)) < size; ++id) ids.push_back(id);
    std::sort(ids.begin(), ids.end(), [this](int a, int b) { return better(a, b); });
    size_t kept = 0;
    for (double mass = 0; kept < ids.size() && (kept == 0 || mass < top_p * total);) mass += weights[ids[kept++]];
    ids.resize(kept);
    return ids;
  }

  void filter(const Rule& rule) {
    if (rule.top_k > 0 && rule.top_k < rule.vocabulary) keep(best(rule.top_k));
    if (rule.top_p < 1) keep(nucleus(rule.temperature, rule.top_p));
    if (rule.min_p > 0) {
      const float least = peak() + rule.temperature * std::log(rule.min_p);
      for (int id = 0; id < size; ++id) values[id] = values[id] >= least ? values[id] : -INFINITY;
    }
  }

  const Kernels& kernels_;
};

}  // namespace

Ranking rank(Device& device, const Matrix& logits, int row, const Rule& rule, uint64_t key, int count, float softness) {
  Scores scores(device, logits, row, rule);
  if (rule.temperature > 0) {
    // A token this far down cannot come first whatever its noise, so a plain sample need not draw it.
    const float floor =
        count == 1 ? std::nextafter(scores.peak() - kNoiseRange * rule.temperature, -INFINITY) : -INFINITY;
    device.kernels.add_noise(scores.values, scores.size, key, rule.temperature, floor);
  }
  Ranking ranking{scores.best(count), {}};
  const float total = softness > 0 ? scores.weigh(softness) : 0;
  for (int id : ranking.first) ranking.second.push_back(softness > 0 ? scores.weights[id] / total : scores.values[id]);
  return ranking;
}

Matrix probabilities(Device& device, const Matrix& logits, int row, const Rule& rule) {
  Scores scores(device, logits, row, rule);
  Matrix out(1, rule.vocabulary);
  float* result = out.row(0);
  std::fill_n(result, rule.vocabulary, 0.0f);
  if (rule.temperature == 0) {
    for (int id : scores.best(1)) result[id] = 1;
  } else if (const float total = scores.weigh(rule.temperature); total > 0) {
    for (int id = 0; id < rule.vocabulary; ++id) result[id] = scores.weights[id] / total;
  }
  return out;
}

Matrix spread(int rows, int vocabulary, std::span<const Piece> pieces) {
  Matrix out(rows, vocabulary);
  for (int r = 0; r < rows; ++r) std::fill_n(out.row(r), vocabulary, -INFINITY);
  for (const auto& [first_row, ids, logits] : pieces) {
    require(logits && first_row >= 0 && first_row <= rows - logits->rows() && int(ids.size()) == logits->columns(),
            "a piece does not fit the logits");
    check_ids(ids, vocabulary);
    for (int r = 0; r < logits->rows(); ++r) {
      float* target = out.row(first_row + r);
      const float* source = logits->row(r);
      for (int id : ids) target[id] = *source++;
    }
  }
  return out;
}

Ranking logprobs(Device& device, const Matrix& logits, int row, int token, int count) {
  require(token >= 0 && token < logits.columns(), "the token is outside the vocabulary");
  Scores scores(device, logits, row, logits.columns());
  const float peak = scores.peak(), log_total = std::log(scores.weigh(1));
  Ranking ranking{scores.best(count), {}};
  ranking.first.insert(ranking.first.begin(), token);
  for (int id : ranking.first) ranking.second.push_back(scores.values[id] - peak - log_total);
  return ranking;
}

}  // namespace drafttree
