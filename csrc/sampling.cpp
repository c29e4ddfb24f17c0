// Each piece of each row is a task for the threads. top_k, top_p and min_p all keep the tokens down to some rank, so
// together they come to one cutoff, which is found first.
#include "sampling.h"

#include <algorithm>
#include <numeric>

#include "scores.h"

namespace drafttree {
namespace {

constexpr int kLikelyNucleus = 64;  // Most nuclei have fewer tokens, and are found among a row's best in one sweep.
constexpr int kBuckets = 1024;      // For the others: ranges of scores...
constexpr float kBucketsPerNat = 32;
constexpr double kWeightUnit = 0x1p34;  // ...whose weights are summed as integers, so that the order cannot matter.
constexpr int kHighestId = 1 << 28;

void check_ids(std::span<const int> ids, int vocabulary) {
  unsigned outside = 0;  // No early exit, so that the loop is vectorized.
  for (int id : ids) outside |= unsigned(id) >= unsigned(vocabulary);
  require(!outside, "a token id is outside the vocabulary");
}

void check_params(const LogitParams& params) {
  require(params.vocabulary > 0 && params.vocabulary <= kHighestId, "the vocabulary must not be empty");
  require(params.biased.size() == params.biases.size() && params.shared.biased.size() == params.shared.biases.size(),
          "each biased token needs one bias");
  require(params.temperature >= 0 && params.top_k >= 0, "temperature and top_k must not be negative");
  for (const auto* ids : {&params.repeated, &params.biased, &params.shared.repeated, &params.shared.biased}) {
    check_ids(*ids, params.vocabulary);
  }
}

// A query, cut into pieces and to its vocabulary.
struct Row {
  explicit Row(const Query& query) : params(*query.params), key(query.key) {
    check_params(params);
    for (const auto& [logits, given, ids, first] : query.segments) {
      const int size = ids ? int(std::lower_bound(ids, ids + given, params.vocabulary) - ids)
                           : std::min(given, params.vocabulary - first);
      for (int start = 0; start < size; start += kPieceTokens) {
        pieces.push_back(
            {logits + start, std::min(kPieceTokens, size - start), ids ? ids + start : nullptr, first + start});
      }
    }
  }

  const LogitParams& params;
  uint64_t key;
  std::vector<Segment> pieces;
  Token cutoff = kLastToken;
};

// Calls body(scores, row index, piece index, thread) for every piece of the rows, on all threads.
template <class Body>
void for_each_piece(Device& device, std::span<const Row> rows, const Body& body) {
  std::vector<std::pair<int, int>> tasks;
  for (size_t r = 0; r < rows.size(); ++r) {
    for (size_t piece = 0; piece < rows[r].pieces.size(); ++piece) tasks.emplace_back(r, piece);
  }
  device.reserve_scratch(Scores::kScratchFloats);
  device.pool.run(int(tasks.size()), [&](int task, int thread) {
    const auto [r, piece] = tasks[task];
    Scores scores(device.kernels, rows[r].pieces[piece], rows[r].params, device.scratch[thread].data<float>());
    scores.cut_after(rows[r].cutoff);
    body(scores, r, piece, thread);
  });
}

// What one sweep finds out about a row.
struct Summary {
  std::vector<Token> best;  // In order.
  float peak = -INFINITY;   // With a temperature: the highest score...
  float total = 0;          // ...and the sum of all weights.
  float temperature;

  float weight(float score) const { return std::exp((score - peak) * coldness(temperature)); }
};

// Finds each row's `count` best tokens and, if `temperature` is positive, its softmax's denominator.
std::vector<Summary> sweep(Device& device, std::span<const Row> rows, int count, float temperature, bool noisy) {
  require(count >= 0, "the count must not be negative");
  struct Mass {
    float peak, total;
  };
  const size_t threads = device.pool.threads();
  std::vector<Leaders> leaders(rows.size() * threads, Leaders(count));
  std::vector<std::vector<Mass>> masses;
  for (const Row& row : rows) masses.emplace_back(row.pieces.size(), Mass{-INFINITY, 0});

  for_each_piece(device, rows, [&](Scores& scores, int r, int piece, int thread) {
    const Row& row = rows[r];
    if (noisy && row.params.temperature > 0) scores.add_noise(row.key, row.params.temperature, count == 1);
    Leaders& own = leaders[r * threads + thread];
    scores.for_each_above([&] { return own.threshold(); }, [&](Token token, int) { own.offer(token); });
    if (const float peak = temperature > 0 ? scores.peak() : -INFINITY; peak > -INFINITY) {
      masses[r][piece] = {peak, scores.weigh(peak, temperature)};
    }
  });

  std::vector<Summary> summaries(rows.size(), Summary{.temperature = temperature});
  for (size_t r = 0; r < rows.size(); ++r) {
    Summary& summary = summaries[r];
    for (const Leaders& own : std::span(leaders).subspan(r * threads, threads)) {
      summary.best.insert(summary.best.end(), own.tokens().begin(), own.tokens().end());
    }
    std::sort(summary.best.begin(), summary.best.end());
    summary.best.resize(std::min(summary.best.size(), size_t(count)));
    for (const Mass& mass : masses[r]) summary.peak = std::max(summary.peak, mass.peak);
    for (const Mass& mass : masses[r]) summary.total += mass.total ? mass.total * summary.weight(mass.peak) : 0;
  }
  return summaries;
}

Summary sweep(Device& device, const Row& row, int count, float temperature) {
  return sweep(device, {&row, 1}, count, temperature, false).front();
}

// The first of these ranked tokens at which their weights add up to `needed`, or null.
const Token* reach_weight(std::span<const Token> tokens, const Summary& summary, double needed) {
  for (const Token& token : tokens) {
    if ((needed -= summary.weight(token.score)) <= 0) return &token;
  }
  return nullptr;
}

// The last token of a nucleus of any size. A histogram of the weights shows which few tokens need sorting.
Token end_of_wide_nucleus(Device& device, const Row& row, const Summary& summary) {
  const float buckets_per_score = kBucketsPerNat * coldness(summary.temperature);
  const auto bucket_of = [&](float score) {
    return int(std::min(kBuckets - 1.0f, (summary.peak - score) * buckets_per_score));
  };
  const auto floor_of = [&](int bucket) {  // Below all of its scores.
    return std::nextafter(summary.peak - float(bucket + 2) / buckets_per_score, -INFINITY);
  };

  std::vector<std::array<uint64_t, kBuckets>> histograms(device.pool.threads());
  const float lowest = floor_of(kBuckets);
  for_each_piece(device, {&row, 1}, [&](Scores& scores, int, int, int thread) {
    scores.weigh(summary.peak, summary.temperature);
    scores.for_each_above([&] { return lowest; },
                          [&](Token token, int index) {
                            histograms[thread][bucket_of(token.score)] += int64_t(scores.weight(index) * kWeightUnit);
                          });
  });

  double needed = double(row.params.top_p) * summary.total;
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    uint64_t units = 0;
    for (const auto& histogram : histograms) units += histogram[bucket];
    if (double(units) / kWeightUnit < needed) {
      needed -= double(units) / kWeightUnit;
      continue;
    }
    std::vector<std::vector<Token>> found(device.pool.threads());
    const float floor = floor_of(bucket);
    for_each_piece(device, {&row, 1}, [&](Scores& scores, int, int, int thread) {
      scores.for_each_above([&] { return floor; },
                            [&](Token token, int) {
                              if (bucket_of(token.score) == bucket) found[thread].push_back(token);
                            });
    });
    std::vector<Token> tokens;
    for (const auto& own : found) tokens.insert(tokens.end(), own.begin(), own.end());
    std::sort(tokens.begin(), tokens.end());
    const Token* last = reach_weight(tokens, summary, needed);
    return last ? *last : tokens.empty() ? kLastToken : tokens.back();
  }
  return kLastToken;
}

// The last token that top_k, then top_p, and then min_p keep.
Token find_cutoff(Device& device, const Row& row) {
  const LogitParams& params = row.params;
  const bool has_top_k = params.top_k > 0 && params.top_k < params.vocabulary, has_top_p = params.top_p < 1;
  if (params.temperature == 0 || !(has_top_k || has_top_p || params.min_p > 0)) return kLastToken;

  const int count = has_top_k ? params.top_k : has_top_p ? kLikelyNucleus : 1;
  Summary summary = sweep(device, row, count, has_top_p && !has_top_k ? params.temperature : 0);
  if (summary.best.empty()) return kLastToken;
  summary.peak = summary.best.front().score;
  summary.temperature = params.temperature;

  Token cutoff = has_top_k ? summary.best.back() : kLastToken;
  if (has_top_p && std::isfinite(summary.peak)) {
    double total = summary.total;
    for (size_t i = 0; has_top_k && i < summary.best.size(); ++i) total += summary.weight(summary.best[i].score);
    const Token* last = reach_weight(summary.best, summary, params.top_p * total);
    if (last) cutoff = *last;
    if (!last && !has_top_k) cutoff = end_of_wide_nucleus(device, row, summary);
  }
  if (params.min_p > 0) {
    cutoff = std::min(cutoff, Token{summary.peak + params.temperature * std::log(params.min_p), kHighestId});
  }
  return cutoff;
}

Row filtered_row(Device& device, const Query& query) {
  Row row(query);
  row.cutoff = find_cutoff(device, row);
  return row;
}

}  // namespace

Segment segment_of(const Matrix& logits, int row, std::span<const int> ids) {
  require(row >= 0 && row < logits.rows(), "the row is outside the logits");
  if (ids.empty()) return {logits.row(row), logits.columns()};
  unsigned disordered = ids.front() < 0;
  for (size_t i = 1; i < ids.size(); ++i) disordered |= ids[i - 1] >= ids[i];
  require(!disordered && int(ids.size()) == logits.columns(), "each column needs a token id, in rising order");
  return {logits.row(row), logits.columns(), ids.data()};
}

std::vector<Ranking> rank(Device& device, std::span<const Query> queries, int count, float score_temperature) {
  std::vector<Row> rows;
  for (const Query& query : queries) rows.push_back(filtered_row(device, query));
  std::vector<Ranking> rankings;
  for (const Summary& summary : sweep(device, rows, count, score_temperature, true)) {
    auto& [ids, values] = rankings.emplace_back();
    for (const auto [score, id] : summary.best) {
      ids.push_back(id);
      values.push_back(score_temperature > 0 ? summary.weight(score) / summary.total : score);
    }
  }
  return rankings;
}

Matrix probabilities(Device& device, const Query& query) {
  const Row row = filtered_row(device, query);
  const float temperature = row.params.temperature;
  Matrix out(1, row.params.vocabulary);
  float* result = out.row(0);
  std::fill_n(result, out.columns(), 0.0f);
  const Summary summary = sweep(device, row, temperature == 0, temperature);
  for (const Token& greedy : summary.best) result[greedy.id] = 1;
  if (!(summary.total > 0)) return out;
  for_each_piece(device, {&row, 1}, [&](Scores& scores, int, int index, int) {
    const Segment& piece = row.pieces[index];
    scores.weigh(summary.peak, temperature);
    for (int i = 0; i < piece.size; ++i) result[piece.id(i)] = scores.weight(i) / summary.total;
  });
  return out;
}

Ranking logprobs(Device& device, const Matrix& logits, int row, int token, int count) {
  require(token >= 0 && token < logits.columns(), "the token is outside the vocabulary");
  const LogitParams unchanged{.vocabulary = logits.columns()};
  Summary summary = sweep(device, Row({{segment_of(logits, row)}, &unchanged}), count, 1);
  summary.best.insert(summary.best.begin(), {logits.row(row)[token], token});
  Ranking ranking;
  for (const auto [score, id] : summary.best) {
    ranking.first.push_back(id);
    ranking.second.push_back(score - summary.peak - std::log(summary.total));
  }
  return ranking;
}

}  // namespace drafttree
