// A row's result has the same bits whatever rows are beside it:
//  - It is routed alone, and a tie goes to the lower expert.
//  - Rows are grouped by expert, so that each expert is read once. A matmul's rows do not affect each other.
//  - Its experts' results are added in its own order of rank, not in the order in which they were computed.
#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "matmul.h"

namespace drafttree {
namespace {

// One of a row's experts.
struct Choice {
  int expert;
  float weight;
  int gathered;  // Where the row lies in that expert's batch, counted over all batches.
};

// Fills a row's choices, best first. `scratch` holds two floats for each expert, padded.
void route(const Kernels& kernels, const Routing& routing, const float* logits, int count, float* scratch,
           std::span<Choice> choices) {
  const int padded = round_up(count, kGroup);
  float *scores = scratch, *keys = scratch + padded;
  float total = 1;
  if (routing.sigmoid) {
    std::fill_n(keys, padded, 1.0f);
    kernels.gate(keys, logits, padded, Activation::sigmoid, scores);
  } else {
    std::fill(std::copy_n(logits, count, keys), keys + padded, -INFINITY);
    total = kernels.exponentiate(keys, padded, kernels.maximum(keys, padded), 1, scores);
  }
  for (int e = 0; e < count; ++e) keys[e] = (routing.sigmoid ? scores[e] : logits[e]) + routing.selection_bias[e];

  // An insertion sort of the best so far. An expert passes only those that it strictly beats.
  const int active = routing.active;
  for (int e = 0; e < count; ++e) {
    int rank = std::min(e, active);
    for (; rank > 0 && keys[e] > keys[choices[rank - 1].expert]; --rank) {
      if (rank < active) choices[rank] = choices[rank - 1];
    }
    if (rank < active) choices[rank].expert = e;
  }

  if (routing.normalized) {
    total = 1e-20f;  // Every sigmoid may be 0.
    for (const Choice& choice : choices) total += scores[choice.expert];
  }
  for (Choice& choice : choices) choice.weight = scores[choice.expert] / total * routing.scales[choice.expert];
}

// The experts that some row has chosen, each with its batch of rows.
struct Groups {
  // Also sets each choice's `gathered`.
  Groups(std::span<Choice> choices, int count, int active) : batches{{0}, std::vector<int>(choices.size())} {
    std::vector<int> sizes(count), next(count);
    for (const Choice& choice : choices) ++sizes[choice.expert];
    for (int expert = 0; expert < count; ++expert) {
      if (!sizes[expert]) continue;
      next[expert] = batches.starts.back();
      experts.push_back(expert);
      batches.starts.push_back(next[expert] + sizes[expert]);
    }
    for (size_t i = 0; i < choices.size(); ++i) {
      choices[i].gathered = next[choices[i].expert]++;
      batches.rows[choices[i].gathered] = int(i / active);
    }
  }

  // Calls body(expert, task, batch) for each task of each expert's matmul. A thread goes through one after another.
  template <class Body>
  void run(Device& device, int tasks, const Body& body) const {
    device.pool.run(int(experts.size()) * tasks, [&](int i, int) { body(experts[i / tasks], i % tasks, i / tasks); });
  }

  std::vector<int> experts;
  RowBatches batches;
};

// The activations inside the experts' MLPs, for each gathered row.
Matrix project_up(Device& device, const Matrix& x, const Experts& experts, const Groups& groups) {
  const bool is_gated = !experts.gates.empty();
  const Weight* formats[] = {&experts.ups[0], is_gated ? &experts.gates[0] : &experts.ups[0]};
  const Inputs inputs(device, x, formats, groups.batches);
  Matrix hidden(int(groups.batches.rows.size()), experts.ups[0].outputs);
  const Epilogue activate{.activation = experts.activation};
  const Epilogue multiply{.activation = beside_gate(experts.activation), .multiply = hidden.row(0)};
  groups.run(device, tasks_of(experts.ups[0]), [&](int expert, int task, int batch) {
    if (is_gated) inputs.multiply(experts.gates[expert], task, hidden, activate, batch);
    inputs.multiply(experts.ups[expert], task, hidden, is_gated ? multiply : activate, batch);
  });
  return hidden;
}

Matrix project_down(Device& device, const Matrix& hidden, const Experts& experts, const Groups& groups) {
  const Weight* formats[] = {&experts.downs[0]};
  const Inputs inputs(device, hidden, formats, {groups.batches.starts, {}});
  Matrix results(hidden.rows(), experts.downs[0].outputs);
  groups.run(device, tasks_of(experts.downs[0]), [&](int expert, int task, int batch) {
    inputs.multiply(experts.downs[expert], task, results, {}, batch);
  });
  return results;
}

}  // namespace

Experts::Experts(std::vector<Weight> given_gates, std::vector<Weight> given_ups, std::vector<Weight> given_downs,
                 Activation activation, Routing given_routing)
    : gates(std::move(given_gates)),
      ups(std::move(given_ups)),
      downs(std::move(given_downs)),
      activation(activation),
      routing(std::move(given_routing)) {
  require(routing.active >= 1 && routing.active <= count(), "a row takes between one and all of the experts");
  require(downs.size() == ups.size() && (gates.empty() || gates.size() == ups.size()), "an expert lacks a weight");
  require(routing.selection_bias.size() == ups.size() && routing.scales.size() == ups.size(),
          "the routing does not match the experts");
  for (const std::vector<Weight>* weights : {&gates, &ups, &downs}) {
    for (const Weight& weight : *weights) {
      const Weight& first = weights->front();
      require(weight.format == first.format && weight.panel_columns == first.panel_columns &&
                  weight.inputs == first.inputs && weight.outputs == first.outputs,
              "the experts differ in shape or format");
    }
  }
  require(downs[0].inputs == ups[0].outputs && (gates.empty() || gates[0].outputs == ups[0].outputs),
          "an expert's weights do not match each other");
}

Matrix mix_experts(Device& device, const Matrix& x, const Matrix& logits, Experts& experts, const Matrix* residual) {
  Matrix out(x.rows(), experts.downs[0].outputs);
  require(logits.rows() == x.rows() && logits.columns() == experts.count(), "the router does not match the experts");
  require(!residual || (residual->rows() == out.rows() && residual->columns() == out.columns()),
          "the residual does not match the output");
  const int active = experts.routing.active;
  std::vector<Choice> choices(size_t(x.rows()) * active);
  const auto choices_of = [&](int r) { return std::span(choices).subspan(size_t(r) * active, active); };

  device.reserve_scratch(2 * logits.stride());
  run_over(device, int64_t{x.rows()} * logits.stride(), x.rows(), [&](int r, int thread) {
    route(device.kernels, experts.routing, logits.row(r), experts.count(), device.scratch[thread].data<float>(),
          choices_of(r));
  });
  const Groups groups(choices, experts.count(), active);
  experts.reads += groups.experts.size();

  const Matrix results = project_down(device, project_up(device, x, experts, groups), experts, groups);
  run_over(device, int64_t{results.rows()} * results.stride(), x.rows(), [&](int r, int) {
    float* row = out.row(r);
    std::fill_n(row, out.stride(), 0.0f);
    for (const Choice& choice : choices_of(r)) {
      device.kernels.add(results.row(choice.gathered), choice.weight, row, out.stride(), row);
    }
    if (residual) device.kernels.add(row, 1, residual->row(r), out.stride(), row);
  });
  return out;
}

}  // namespace drafttree
