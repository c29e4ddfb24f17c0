// One thread's working copy of a piece of a row of logits, with the steps of sampling that need no other piece.
#pragma once

#include <cmath>

#include "sampling.h"

namespace drafttree {

// Rows are cut into pieces of this many logits, which fit the CPU's cache. The cuts never depend on the threads, so
// neither do the bits of a sum over the pieces.
constexpr int kPieceTokens = 8192;

struct Token {
  float score;
  int id;

  // Whether it ranks before the other.
  bool operator<(const Token& other) const { return score > other.score || (score == other.score && id < other.id); }
};

constexpr Token kLastToken{-INFINITY, 0};  // As a cutoff, it keeps every possible token.

// The best `count` of the tokens that it is offered.
class alignas(64) Leaders {
 public:
  explicit Leaders(int count) : count_(count) {}
  void offer(Token token);

  // Only a score above this can get in.
  float threshold() const { return threshold_; }

  // In no order.
  const std::vector<Token>& tokens() const { return heap_; }

 private:
  size_t count_;
  std::vector<Token> heap_;  // The worst is in front.
  float threshold_ = count_ ? -INFINITY : INFINITY;
};

// Scores start as the logits, with penalties, biases and the grammar's mask. Tokens that are ruled out have -inf.
class Scores {
 public:
  static constexpr size_t kScratchFloats = 2 * kPieceTokens;

  Scores(const Kernels& kernels, const Segment& piece, const LogitParams& params, float* scratch);

  // Rules out the tokens that rank after `cutoff`.
  void cut_after(Token cutoff);

  // Adds temperature * gumbel(key, token). With `only_first`, tokens that cannot come first may be left as they are.
  void add_noise(uint64_t key, float temperature, bool only_first);

  float peak() const { return kernels_.maximum(values_, size_); }

  // Sets each token's weight to exp((score - peak) / temperature), and returns their sum.
  float weigh(float peak, float temperature);
  float weight(int index) const { return weights_[index]; }

  // Calls visit(token, index) for each token whose score is above threshold(), which may rise on the way.
  template <class Threshold, class Visit>
  void for_each_above(const Threshold& threshold, const Visit& visit) const {
    for (int index = 0; index < size_; ++index) {
      const float least = threshold();
      if (!(values_[index] > least) && (index = kernels_.find_above(values_, index, size_, least)) == size_) return;
      visit(Token{values_[index], piece_.id(index)}, index);
    }
  }

 private:
  int find(int id) const;
  void penalize(const std::vector<int>& ids, float penalty);
  void add_biases(const LogitParams& params);
  void mask(const std::vector<uint32_t>& allowed);

  const Kernels& kernels_;
  const Segment& piece_;
  const int size_;  // Padded.
  float *const values_, *const weights_;
};

// 1 / temperature, kept finite.
inline float coldness(float temperature) { return 1 / std::max(temperature, 1e-30f); }

}  // namespace drafttree
