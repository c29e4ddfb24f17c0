// The vocabulary-sized work of sampling. Ties always go to the lower token id.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "device.h"

namespace drafttree {

// The penalties and biases of the text so far, which all nodes of a tree share.
struct SharedPenalties {
  std::vector<int> repeated;
  std::vector<int> biased;
  std::vector<float> biases;
};

// How a row of logits becomes a distribution. The steps apply in the order of the fields.
struct LogitParams {
  int vocabulary;  // A row is cut or padded to this many tokens.
  std::vector<int> repeated;
  float repetition_penalty;
  std::vector<int> biased;
  std::vector<float> biases;
  float temperature;  // 0 is greedy, and skips the filters below.
  int top_k;
  float top_p, min_p;
  std::vector<uint32_t> allowed = {};  // Unless empty: one bit per token. It applies before the temperature.
  // Applied along with `repeated` and `biases`. A token that is biased in both takes only `biases`.
  SharedPenalties shared = {};
};

using Ranking = std::pair<std::vector<int>, std::vector<float>>;  // Token ids, and a value for each.

// Consecutive logits of one row. They are for the tokens `ids`, in rising order, or else for those from `first` on.
struct Segment {
  const float* logits;
  int size;
  const int* ids = nullptr;
  int first = 0;

  int id(int index) const { return ids ? ids[index] : first + index; }
};

// A row of logits to be sampled. A trimmed head has a segment for each of its parts. Other tokens are impossible.
struct Query {
  std::vector<Segment> segments;
  const LogitParams* params;
  uint64_t key = 0;
};

// A row of a matrix as a segment. Unless `ids` is empty, it has the token of each column.
Segment segment_of(const Matrix& logits, int row, std::span<const int> ids = {});

// For each query, the `count` best tokens by logit + temperature * gumbel(key, token), best first; fewer if fewer are
// possible. The first is a sample. Each comes with that score or, if `score_temperature` is positive, with its
// probability under softmax(score / score_temperature).
std::vector<Ranking> rank(Device& device, std::span<const Query> queries, int count, float score_temperature);

// The distribution that `rank` samples from. All zeros if no token is possible.
Matrix probabilities(Device& device, const Query& query);

// The model's own log-probabilities: of `token`, then of the `count` likeliest tokens.
Ranking logprobs(Device& device, const Matrix& logits, int row, int token, int count);

}  // namespace drafttree
