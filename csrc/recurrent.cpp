// The accumulated-transition form of a tree scan rounds differently from stepping. So this walks the tree depth-first
// instead, for one small slice of the state at a time, with the very arithmetic of plain decoding.
#include "recurrent.h"

#include <algorithm>
#include <cmath>

namespace drafttree {
namespace {

constexpr int kMostTaps = 16;
constexpr int kCommitted = -1;
constexpr size_t kNodesKept = 64;  // `replay` frees buffers for more nodes than this: only prefill needs them.

struct Visit {
  int node, from, to;  // The scratch slices that hold its parent's state and its own.
};

// A depth-first order over this pass's nodes and their ancestors. A node's largest subtree comes last and overwrites
// the node's state in place, so a tree of n nodes needs at most 1 + log2(n) scratch slices.
class Walk {
 public:
  explicit Walk(const Span& span) : children_(span.parents.size() + 1) {
    const int count = int(span.parents.size());
    std::vector<int> sizes(count);
    for (int node = count - 1; node >= 0; --node) {
      if (node < count - span.query_rows && !sizes[node]) continue;
      const int parent = span.parents[node];
      ++sizes[node];
      if (parent >= 0) sizes[parent] += sizes[node];
      children_[parent + 1].push_back(node);
    }
    for (auto& nodes : children_) std::ranges::sort(nodes, {}, [&](int node) { return sizes[node]; });
    for (int root : children_[0]) descend(root, kCommitted, 0);
  }

  std::vector<Visit> visits;
  int slices = 0;

 private:
  void descend(int node, int from, int to) {
    slices = std::max(slices, to + 1);
    for (;; from = to) {
      visits.push_back({node, from, to});
      const std::vector<int>& below = children_[node + 1];
      if (below.empty()) return;
      for (size_t i = 0; i + 1 < below.size(); ++i) descend(below[i], to, to + 1);
      node = below.back();
    }
  }

  std::vector<std::vector<int>> children_;  // Node i's children are at i + 1, and the roots at 0.
};

// One slice of one head's state.
struct Slice {
  const Kernels& kernels;
  const Mixer& mixer;
  Recurrent::Layer& layer;
  int head, index;
  const MixerShape& shape = mixer.shape;
  int column = head * shape.head_size + index * kSlice, width = std::min(kSlice, shape.head_size - index * kSlice);

  float* committed() const {
    return layer.state.data() + (size_t(head) * shape.slices() + index) * shape.slice_floats();
  }

  // Advances the state over one node. `out` is the node's row of results, or null.
  void step(int node, const float* from, float* to, float* out) const {
    const float* row = layer.mixed.data() + node * shape.stride();
    const float* writes = row + shape.inner() + head / (shape.heads / shape.groups) * shape.state_size;
    const float* reads = out ? writes + shape.groups * shape.state_size : nullptr;
    const float dt = layer.steps[size_t(node) * shape.heads + head];
    float inputs[kSlice] = {}, results[kSlice];
    for (int i = 0; i < width; ++i) inputs[i] = dt * row[column + i];
    kernels.recur({from, to, std::exp(dt * mixer.rates[head]), inputs, writes, reads, shape.state_size, results});
    for (int i = 0; out && i < width; ++i) out[column + i] = results[i] + mixer.skips[head] * row[column + i];
  }
};

// Computes one node's convolution and dt. The window is its nearest ancestors, continued into the committed rows.
void prepare(const Kernels& kernels, const Mixer& mixer, Recurrent::Layer& layer, const Span& span, int node,
             const float* steps) {
  const MixerShape& shape = mixer.shape;
  const float* window[kMostTaps];
  for (int tap = shape.taps - 1, at = node; tap >= 0; --tap, at = at >= 0 ? span.parents[at] : at - 1) {
    window[tap] = layer.inputs.data() + (shape.taps - 1 + at) * shape.stride();
  }
  const float* weights = mixer.convolution.data();
  kernels.convolve(window, weights, weights + shape.taps * shape.stride(), shape.taps, int(shape.stride()),
                   layer.mixed.data() + node * shape.stride());
  for (int head = 0; head < shape.heads; ++head) {
    const float x = steps[head] + mixer.step_biases[head], softplus = x > 20 ? x : std::log1p(std::exp(x));
    layer.steps[size_t(node) * shape.heads + head] = std::clamp(softplus, mixer.least_step, mixer.most_step);
  }
}

void gate_and_norm(const Kernels& kernels, const Mixer& mixer, const float* gates, float* row, float* scratch) {
  kernels.gate(gates, round_up(mixer.shape.inner(), kGroup), row);
  for (const Norm& norm : mixer.norms) {
    std::fill(std::copy_n(row, norm.size, scratch), scratch + round_up(norm.size, kGroup), 0.0f);
    norm.apply(kernels, scratch, scratch);
    row = std::copy_n(scratch, norm.size, row);
  }
}

}  // namespace

Mixer::Mixer(MixerShape shape, const Matrix& taps, const Matrix& by_head, Values norm, float epsilon, float least_step,
             float most_step)
    : shape(shape), least_step(least_step), most_step(most_step) {
  for (int size : {shape.heads, shape.head_size, shape.groups, shape.state_size}) {
    require(size > 0 && size <= 1 << 12, "a mixer needs a positive shape");
  }
  require(shape.heads % shape.groups == 0 && shape.taps > 0 && shape.taps <= kMostTaps && least_step <= most_step,
          "a mixer's groups, taps or limits are out of range");
  require(taps.rows() == shape.taps + 1 && taps.columns() == shape.channels() && by_head.rows() == 3 &&
              by_head.columns() == shape.heads && int(norm.size()) == shape.inner(),
          "a mixer's weights do not match its shape");
  convolution.assign(taps.row(0), taps.row(taps.rows()));
  int row = 0;
  for (auto* values : {&rates, &step_biases, &skips}) {
    values->assign(by_head.row(row), by_head.row(row) + shape.heads);
    ++row;
  }
  const size_t size = norm.size() / shape.groups;
  for (int group = 0; group < shape.groups; ++group) norms.emplace_back(norm.subspan(group * size, size), epsilon);
}

Recurrent::Recurrent(const Mixer& mixer, int count) : shape(mixer.shape) {
  require(count > 0 && count <= 1 << 14, "a state needs some layers");
  layers.resize(count);
  for (Layer& layer : layers) {
    layer.state.resize(shape.slice_floats() * shape.slices() * shape.heads);
    layer.inputs.resize((shape.taps - 1) * shape.stride());
  }
}

size_t Recurrent::bytes() const {
  size_t floats = 0;
  for (const Layer& l : layers) floats += l.state.size() + l.inputs.size() + l.mixed.size() + l.steps.size();
  return floats * sizeof(float);
}

Matrix scan(Device& device, const Matrix& gates, const Matrix& inputs, const Matrix& steps, const Mixer& mixer,
            const std::vector<Recurrent*>& states, const Layout& layout, int layer) {
  const MixerShape& shape = mixer.shape;
  const int rows = int(layout.rows.size());
  require(gates.rows() == rows && inputs.rows() == rows && steps.rows() == rows && gates.columns() == shape.inner() &&
              inputs.columns() == shape.channels() && steps.columns() == shape.heads,
          "the scan's inputs do not match the mixer and the layout");
  require(states.size() == layout.spans.size() && !layout.has_query_only, "each span needs a state and a tree");

  std::vector<Walk> walks;
  std::vector<int> first_rows;  // Where each span's node 0 would lie among the rows.
  int slices = 0, row = 0;
  for (size_t i = 0; i < states.size(); ++i) {
    const Span& span = layout.spans[i];
    const size_t nodes = span.parents.size();
    require(states[i] && states[i]->shape == shape && layer >= 0 && layer < int(states[i]->layers.size()),
            "a state does not match the mixer");
    Recurrent::Layer& own = states[i]->layers[layer];
    require(own.steps.size() == (nodes - span.query_rows) * shape.heads, "a state has other nodes than its span");
    own.inputs.insert(own.inputs.end(), inputs.row(row), inputs.row(row + span.query_rows));
    own.mixed.resize(nodes * shape.stride());
    own.steps.resize(nodes * shape.heads);
    slices = std::max(slices, walks.emplace_back(span).slices);
    row += span.query_rows;
    first_rows.push_back(row - int(nodes));
  }

  Matrix out(rows, shape.inner());
  device.reserve_scratch(std::max(slices * shape.slice_floats(), size_t(out.stride())));
  device.pool.run(rows, [&](int r, int) {
    const int i = layout.rows[r].span;
    prepare(device.kernels, mixer, states[i]->layers[layer], layout.spans[i], r - first_rows[i], steps.row(r));
  });
  device.pool.run(int(states.size()) * shape.heads, [&](int task, int thread) {
    const int i = task / shape.heads, old = int(layout.spans[i].parents.size()) - layout.spans[i].query_rows;
    const auto scratch = [&](int index) { return device.scratch[thread].data<float>() + index * shape.slice_floats(); };
    for (int index = 0; index < shape.slices(); ++index) {
      const Slice slice{device.kernels, mixer, states[i]->layers[layer], task % shape.heads, index};
      for (const auto [node, from, to] : walks[i].visits) {
        slice.step(node, from == kCommitted ? slice.committed() : scratch(from), scratch(to),
                   node < old ? nullptr : out.row(first_rows[i] + node));
      }
    }
  });
  device.pool.run(rows, [&](int r, int thread) {
    gate_and_norm(device.kernels, mixer, gates.row(r), out.row(r), device.scratch[thread].data<float>());
  });
  return out;
}

void replay(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& recurrent,
            const std::vector<int>& path) {
  const MixerShape& shape = recurrent.shape;
  require(mixers.size() == recurrent.layers.size(), "each layer needs its mixer");
  for (size_t i = 0; i < mixers.size(); ++i) {
    require(mixers[i] && mixers[i]->shape == shape, "a state does not match the mixer");
    const int nodes = int(recurrent.layers[i].steps.size() / shape.heads);
    for (int node : path) require(node >= 0 && node < nodes, "the path leaves the tentative nodes");
  }
  device.pool.run(int(mixers.size()) * shape.heads, [&](int task, int) {
    const int i = task / shape.heads;
    for (int index = 0; index < shape.slices(); ++index) {
      const Slice slice{device.kernels, *mixers[i], recurrent.layers[i], task % shape.heads, index};
      for (int node : path) slice.step(node, slice.committed(), slice.committed(), nullptr);
    }
  });
  const int history = shape.taps - 1, length = int(path.size());
  for (Recurrent::Layer& layer : recurrent.layers) {
    std::vector<float> latest;
    for (int at = length - history; at < length; ++at) {
      const float* row = layer.inputs.data() + (history + (at < 0 ? at : path[at])) * shape.stride();
      latest.insert(latest.end(), row, row + shape.stride());
    }
    layer.inputs = std::move(latest);
    layer.steps.clear();
    layer.mixed.clear();
    if (layer.mixed.capacity() > kNodesKept * shape.stride()) layer.mixed.shrink_to_fit();
  }
}

}  // namespace drafttree
