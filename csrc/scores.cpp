#include "scores.h"

#include <algorithm>
#include <numeric>

namespace drafttree {
namespace {

constexpr float kNoiseRange = 25.5f;  // More than the largest Gumbel noise minus the smallest.

}  // namespace

void Leaders::offer(Token token) {
  if (heap_.size() == count_) {
    if (!(token < heap_.front())) return;
    std::pop_heap(heap_.begin(), heap_.end());
    heap_.pop_back();
  }
  heap_.push_back(token);
  std::push_heap(heap_.begin(), heap_.end());
  // A tie may still get in, since pieces do not come in the order of their ids.
  if (heap_.size() == count_) threshold_ = std::nextafter(heap_.front().score, -INFINITY);
}

Scores::Scores(const Kernels& kernels, const Segment& piece, const LogitParams& params, float* scratch)
    : kernels_(kernels),
      piece_(piece),
      size_(round_up(piece.size, kGroup)),
      values_(scratch),
      weights_(scratch + kPieceTokens) {
  std::fill(std::copy_n(piece.logits, piece.size, values_), values_ + size_, -INFINITY);
  penalize(params.shared.repeated, params.repetition_penalty);
  penalize(params.repeated, params.repetition_penalty);
  add_biases(params);
  if (!params.allowed.empty()) mask(params.allowed);
}

// A token's index, or -1 if it is not in this piece.
int Scores::find(int id) const {
  if (id < piece_.id(0) || id > piece_.id(piece_.size - 1)) return -1;
  if (!piece_.ids) return id - piece_.first;
  const int* found = std::lower_bound(piece_.ids, piece_.ids + piece_.size, id);
  return *found == id ? int(found - piece_.ids) : -1;
}

void Scores::penalize(const std::vector<int>& ids, float penalty) {
  for (int id : ids) {
    const int index = find(id);
    if (index < 0) continue;
    // Chosen by index: the signs are as good as random, so a branch would often be mispredicted.
    const float penalized[] = {values_[index] * penalty, values_[index] / penalty};
    values_[index] = penalized[values_[index] > 0];
  }
}

// Each token gets one addition. Adding a shared bias and then a correction would round twice.
void Scores::add_biases(const LogitParams& params) {
  const auto for_each = [&](const std::vector<int>& ids, const auto& body) {
    for (size_t i = 0; i < ids.size(); ++i) {
      if (const int index = find(ids[i]); index >= 0) body(index, i);
    }
  };
  for_each(params.biased, [&](int index, size_t i) { weights_[index] = values_[index] + params.biases[i]; });
  for_each(params.shared.biased, [&](int index, size_t i) { values_[index] += params.shared.biases[i]; });
  for_each(params.biased, [&](int index, size_t) { values_[index] = weights_[index]; });
}

void Scores::mask(const std::vector<uint32_t>& allowed) {
  const auto word_of = [&](int id) { return size_t(id / 32) < allowed.size() ? allowed[id / 32] : 0; };
  for (int first = 0; first < piece_.size; first += 32) {
    const int end = std::min(piece_.size, first + 32);
    // A whole row's pieces start at multiples of 32, and most words of a mask allow all of their tokens or none.
    if (!piece_.ids && word_of(piece_.id(first)) == ~0u) continue;
    if (!piece_.ids && word_of(piece_.id(first)) == 0) {
      std::fill(values_ + first, values_ + end, -INFINITY);
      continue;
    }
    for (int index = first; index < end; ++index) {
      if (!(word_of(piece_.id(index)) >> piece_.id(index) % 32 & 1)) values_[index] = -INFINITY;
    }
  }
}

void Scores::cut_after(Token cutoff) {
  if (cutoff.score == -INFINITY) return;
  // The tokens before this index win a tie with the cutoff, or are the cutoff.
  const int early = piece_.ids ? int(std::upper_bound(piece_.ids, piece_.ids + piece_.size, cutoff.id) - piece_.ids)
                               : std::clamp(cutoff.id - piece_.first + 1, 0, piece_.size);
  const float least = std::nextafter(cutoff.score, -INFINITY);
  for (int index = 0; index < early; ++index) values_[index] = values_[index] > least ? values_[index] : -INFINITY;
  for (int index = early; index < size_; ++index) {
    values_[index] = values_[index] > cutoff.score ? values_[index] : -INFINITY;
  }
}

void Scores::add_noise(uint64_t key, float temperature, bool only_first) {
  auto* ids = reinterpret_cast<int*>(weights_);
  if (piece_.ids) {
    std::fill(std::copy_n(piece_.ids, piece_.size, ids), ids + size_, 0);
  } else {
    std::iota(ids, ids + size_, piece_.first);
  }
  const float floor = only_first ? std::nextafter(peak() - kNoiseRange * temperature, -INFINITY) : -INFINITY;
  kernels_.add_noise(values_, ids, size_, key, temperature, floor);
}

float Scores::weigh(float peak, float temperature) {
  return kernels_.exponentiate(values_, size_, peak, coldness(temperature), weights_);
}

}  // namespace drafttree
