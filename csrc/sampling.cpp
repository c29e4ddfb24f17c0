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

  Scores(Device& device, const Matrix& logits, int row, const LogitParams& params)
      : Scores(device, logits, row, params.vocabulary) {
    require(params.biased.size() == params.biases.size() && params.shared.biased.size() == params.shared.biases.size(),
            "each biased token needs one bias");
    require(params.temperature >= 0 && params.top_k >= 0, "temperature and top_k must not be negative");
    for (const auto* ids : {&params.repeated, &params.biased, &params.shared.repeated, &params.shared.biased}) {
      check_ids(*ids, params.vocabulary);
    }
    penalize(params.shared.repeated, params.repetition_penalty);
    penalize(params.repeated, params.repetition_penalty);
    add_biases(params);
    if (!params.allowed.empty()) mask(params.allowed);
    if (params.temperature > 0) filter(params);
  }

  float peak() const { return kernels_.maximum(values, size); }

  // Fills `weights` with exp((value - peak) / temperature), and returns their sum.
  float weigh(float temperature) {
    return kernels_.exponentiate(values, size, peak(), 1 / std::max(temperature, kColdest), weights);
  }

  std::vector<int> best(int count) const {
    std::vector<int> heap;  // The best so far, with the worst of them in front.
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
  void add_biases(const LogitParams& params) {
    std::vector<float> own(params.biased.size());
    for (size_t i = 0; i < own.size(); ++i) own[i] = values[params.biased[i]] + params.biases[i];
    for (size_t i = 0; i < params.shared.biased.size(); ++i) values[params.shared.biased[i]] += params.shared.biases[i];
    for (size_t i = 0; i < own.size(); ++i) values[params.biased[i]] = own[i];
  }

  // Rules out all other tokens. `weights` serves as scratch.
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
    double mass = 0;
    while (kept < ids.size() && (kept == 0 || mass < top_p * total)) mass += weights[ids[kept++]];
    ids.resize(kept);
    return ids;
  }

  void filter(const LogitParams& params) {
    if (params.top_k > 0 && params.top_k < params.vocabulary) keep(best(params.top_k));
    if (params.top_p < 1) keep(nucleus(params.temperature, params.top_p));
    if (params.min_p > 0) {
      const float least = peak() + params.temperature * std::log(params.min_p);
      for (int id = 0; id < size; ++id) values[id] = values[id] >= least ? values[id] : -INFINITY;
    }
  }

  const Kernels& kernels_;
};

}  // namespace

Ranking rank(Device& device, const Matrix& logits, int row, const LogitParams& params, uint64_t key, int count,
             float score_temperature) {
  Scores scores(device, logits, row, params);
  if (params.temperature > 0) {
    // A token this far down cannot come first whatever its noise, so a plain sample need not draw it.
    const float floor =
        count == 1 ? std::nextafter(scores.peak() - kNoiseRange * params.temperature, -INFINITY) : -INFINITY;
    device.kernels.add_noise(scores.values, scores.size, key, params.temperature, floor);
  }
  Ranking ranking{scores.best(count), {}};
  const float total = score_temperature > 0 ? scores.weigh(score_temperature) : 0;
  for (int id : ranking.first)
    ranking.second.push_back(score_temperature > 0 ? scores.weights[id] / total : scores.values[id]);
  return ranking;
}

Matrix probabilities(Device& device, const Matrix& logits, int row, const LogitParams& params) {
  Scores scores(device, logits, row, params);
  Matrix out(1, params.vocabulary);
  float* result = out.row(0);
  std::fill_n(result, params.vocabulary, 0.0f);
  if (params.temperature == 0) {
    for (int id : scores.best(1)) result[id] = 1;
  } else if (const float total = scores.weigh(params.temperature); total > 0) {
    for (int id = 0; id < params.vocabulary; ++id) result[id] = scores.weights[id] / total;
  }
  return out;
}

Matrix scatter_logits(int rows, int vocabulary, std::span<const Piece> pieces) {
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
