// The accumulated-transition form of a tree scan rounds differently from stepping. So this walks the tree depth-first
// instead, for one small slice of the state at a time, with the very arithmetic of plain decoding.
#include "recurrent.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace drafttree {
namespace {

constexpr int kMostTaps = 16;
constexpr int kCommitted = -1;
constexpr float kUnitEpsilon = 1e-6f;  // Under the root, where DeltaNet gives keys and queries unit length.
constexpr size_t kNodesKept = 64;      // `replay` frees buffers for more nodes than this: only prefill needs them.

struct Visit {
  int node, from, to;  // The scratch slices that hold its parent's state and its own.
  bool is_leaf;        // No later visit needs its state.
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
      const std::vector<int>& below = children_[node + 1];
      visits.push_back({node, from, to, below.empty()});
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
  int group_offset = shape.group_of(head) * shape.state_size, all_groups = shape.groups * shape.state_size;

  size_t offset() const { return (size_t(head) * shape.slices() + index) * shape.slice_floats(); }
  const float* committed() const { return layer.state.empty() ? mixer.zeros.data() : layer.state.data() + offset(); }
  float* channels(int node) const { return layer.mixed.data() + node * shape.stride(); }
  float dt(int node) const { return layer.steps[size_t(node) * shape.heads + head]; }
  float decay(int node) const { return std::exp(dt(node) * mixer.rates[head]); }

  // Advances the state over a node that has been scanned.
  void advance(int node, const float* from, float* to) const {
    if (shape.kind == MixerKind::mamba2) return mamba_step(node, from, to, nullptr);
    float deltas[kSlice] = {};
    std::copy_n(channels(node) + 2 * all_groups + column, width, deltas);
    const float* key = channels(node) + all_groups + group_offset;
    kernels.recur({from, to, decay(node), deltas, key, nullptr, shape.state_size, nullptr});
  }

  // `out` is the node's row of results, or null.
  void mamba_step(int node, const float* from, float* to, float* out) const {
    const float *x = channels(node) + column, *writes = channels(node) + shape.inner() + group_offset;
    float inputs[kSlice] = {}, results[kSlice];
    for (int i = 0; i < width; ++i) inputs[i] = dt(node) * x[i];
    kernels.recur(
        {from, to, decay(node), inputs, writes, out ? writes + all_groups : nullptr, shape.state_size, results});
    for (int i = 0; out && i < width; ++i) out[column + i] = results[i] + mixer.skips[head] * x[i];
  }

  // Computes a node's delta and its results from its parent's state. So a leaf needs no state of its own.
  void delta_read(int node, const float* from, float beta, float* out) const {
    const float *query = channels(node) + group_offset, *key = query + all_groups;
    float by_key[kSlice], by_query[kSlice];
    kernels.recall(from, key, query, shape.state_size, by_key, by_query);
    const float kept = decay(node), overlap = kernels.dot(key, query, shape.state_size);
    float* values = channels(node) + 2 * all_groups + column;
    for (int i = 0; i < width; ++i) {
      values[i] = beta * (values[i] - kept * by_key[i]);
      out[column + i] = kept * by_query[i] + overlap * values[i];
    }
  }
};

// The rows of one pass through one layer, as tentative nodes of their sequences.
class Nodes {
 public:
  // Records the rows' inputs in the states.
  Nodes(const Matrix& inputs, const Mixer& mixer, const States& states, const Layout& layout, int layer)
      : mixer_(mixer), layout_(layout) {
    const MixerShape& shape = mixer.shape;
    require(inputs.rows() == int(layout.rows.size()) && inputs.columns() == shape.channels(),
            "the inputs do not match the mixer and the layout");
    require(states.size() == layout.spans.size() && !layout.has_query_only, "each span needs a state and a tree");
    int row = 0;
    for (size_t i = 0; i < states.size(); ++i) {
      const Span& span = layout.spans[i];
      const size_t nodes = span.parents.size();
      require(states[i] && states[i]->shape == shape && layer >= 0 && layer < int(states[i]->layers.size()),
              "a state does not match the mixer");
      Recurrent::Layer& own = states[i]->layers[layer];
      require(own.steps.size() == (nodes - span.query_rows) * shape.heads, "a state has other nodes than its span");
      own.inputs.insert(own.inputs.end(), inputs.row(row), inputs.row(row + span.query_rows));
      if (shape.state_size) own.mixed.resize(nodes * shape.stride());
      own.steps.resize(nodes * shape.heads);
      row += span.query_rows;
      layers.push_back(&own);
      first_rows.push_back(row - int(nodes));
    }
  }

  Recurrent::Layer& layer_of(int row) const { return *layers[layout_.rows[row].span]; }
  int node_of(int row) const { return row - first_rows[layout_.rows[row].span]; }

  // A row's window is its nearest ancestors, continued into the committed inputs.
  void convolve(const Kernels& kernels, int row, Activation activation, float* out) const {
    const MixerShape& shape = mixer_.shape;
    const std::vector<int>& parents = layout_.spans[layout_.rows[row].span].parents;
    const float* window[kMostTaps];
    for (int tap = shape.taps - 1, at = node_of(row); tap >= 0; --tap, at = at >= 0 ? parents[at] : at - 1) {
      window[tap] = layer_of(row).inputs.data() + (shape.taps - 1 + at) * shape.stride();
    }
    const float* weights = mixer_.convolution.data();
    kernels.convolve(window, weights, weights + shape.taps * shape.stride(), shape.taps, int(shape.stride()),
                     activation, out);
  }

  std::vector<Recurrent::Layer*> layers;  // By span.
  std::vector<int> first_rows;            // Where each span's node 0 would lie among the rows.

 private:
  const Mixer& mixer_;
  const Layout& layout_;
};

// Gives each of DeltaNet's keys unit length, and each query the length 1 / sqrt(state_size).
void normalize_keys(const Kernels& kernels, const MixerShape& shape, float* channels) {
  for (int vector = 0; vector < 2 * shape.groups; ++vector, channels += shape.state_size) {
    const float squares = kernels.dot(channels, channels, shape.state_size) + kUnitEpsilon;
    const float scale = 1 / std::sqrt(squares * float(vector < shape.groups ? shape.state_size : 1));
    for (int i = 0; i < shape.state_size; ++i) channels[i] *= scale;
  }
}

// Computes one row's convolution and dt.
void prepare(const Kernels& kernels, const Mixer& mixer, const Nodes& nodes, int row, const float* steps) {
  const MixerShape& shape = mixer.shape;
  Recurrent::Layer& layer = nodes.layer_of(row);
  const size_t node = nodes.node_of(row);
  float* channels = layer.mixed.data() + node * shape.stride();
  nodes.convolve(kernels, row, Activation::silu, channels);
  if (shape.kind == MixerKind::deltanet) normalize_keys(kernels, shape, channels);
  for (int head = 0; head < shape.heads; ++head) {
    const float x = steps[head] + mixer.step_biases[head], softplus = x > 20 ? x : std::log1p(std::exp(x));
    layer.steps[node * shape.heads + head] = std::clamp(softplus, mixer.least_step, mixer.most_step);
  }
}

// Mamba-2 gates and then norms. DeltaNet norms and then gates.
void gate_and_norm(const Kernels& kernels, const Mixer& mixer, const float* gates, float* row, float* scratch) {
  const auto gate = [&] { kernels.gate(row, gates, round_up(mixer.shape.inner(), kGroup), Activation::silu, row); };
  if (mixer.shape.kind == MixerKind::mamba2) gate();
  float* part = row;
  for (const Norm& norm : mixer.norms) {
    std::fill(std::copy_n(part, norm.size, scratch), scratch + round_up(norm.size, kGroup), 0.0f);
    norm.apply(kernels, scratch, scratch);
    part = std::copy_n(scratch, norm.size, part);
  }
  if (mixer.shape.kind == MixerKind::deltanet) gate();
}

// Writes the state after a path of `from`'s nodes to `to`, which is either `from` itself or a new state.
void advance(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& from, const std::vector<int>& path,
             Recurrent& to) {
  const MixerShape& shape = from.shape;
  require(mixers.size() == from.layers.size(), "each layer needs its mixer");
  for (size_t i = 0; i < mixers.size(); ++i) {
    require(mixers[i] && mixers[i]->shape == shape, "a state does not match the mixer");
    const int nodes = int(from.layers[i].steps.size() / shape.heads);
    for (int node : path) require(node >= 0 && node < nodes, "the path leaves the tentative nodes");
  }
  for (size_t i = 0; i < mixers.size(); ++i) {
    if (path.empty()) {
      to.layers[i].state = from.layers[i].state;
    } else {
      to.layers[i].state.resize(shape.state_floats());
    }
  }
  device.pool.run(path.empty() || !shape.state_size ? 0 : int(mixers.size()) * shape.heads, [&](int task, int) {
    const int i = task / shape.heads;
    for (int index = 0; index < shape.slices(); ++index) {
      const Slice slice{device.kernels, *mixers[i], from.layers[i], task % shape.heads, index};
      float* target = to.layers[i].state.data() + slice.offset();
      const float* source = slice.committed();
      for (int node : path) slice.advance(node, std::exchange(source, target), target);
    }
  });
  const int history = shape.taps - 1, length = int(path.size());
  for (size_t i = 0; i < mixers.size(); ++i) {
    std::vector<float> latest;
    latest.reserve(history * shape.stride());
    for (int at = length - history; at < length; ++at) {
      const float* row = from.layers[i].inputs.data() + (history + (at < 0 ? at : path[at])) * shape.stride();
      latest.insert(latest.end(), row, row + shape.stride());
    }
    to.layers[i].inputs = std::move(latest);
  }
}

}  // namespace

MixerKind parse_mixer_kind(const std::string& name) {
  constexpr std::array names{"mamba2", "deltanet", "convolution"};
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "unknown kind of mixer");
  return MixerKind(found - names.begin());
}

Mixer::Mixer(MixerShape shape, const Matrix& taps, const Matrix& by_head, Values norm, float epsilon, float least_step,
             float most_step)
    : shape(shape), least_step(least_step), most_step(most_step) {
  const bool has_state = shape.kind != MixerKind::convolution;
  for (int size : {shape.heads, shape.head_size, shape.groups, has_state ? shape.state_size : 1}) {
    require(size > 0 && size <= 1 << 14, "a mixer needs a positive shape");
  }
  require(shape.heads % shape.groups == 0 && shape.taps > 0 && shape.taps <= kMostTaps && least_step <= most_step &&
              (has_state || shape.state_size == 0),
          "a mixer's groups, taps or limits are out of range");
  require(taps.rows() == shape.taps + 1 && taps.columns() == shape.channels(),
          "a convolution does not match its shape");
  convolution.assign(taps.row(0), taps.row(taps.rows()));
  if (!has_state) return;

  require(by_head.rows() == 3 && by_head.columns() == shape.heads && int(norm.size()) == shape.inner(),
          "a mixer's weights do not match its shape");
  int row = 0;
  for (auto* values : {&rates, &step_biases, &skips}) {
    values->assign(by_head.row(row), by_head.row(row) + shape.heads);
    ++row;
  }
  const size_t size = norm.size() / (shape.kind == MixerKind::mamba2 ? shape.groups : shape.heads);
  for (size_t start = 0; start < norm.size(); start += size) norms.emplace_back(norm.subspan(start, size), epsilon);
  zeros.resize(shape.slice_floats());
}

Recurrent::Recurrent(const Mixer& mixer, int count) : shape(mixer.shape) {
  require(count > 0 && count <= 1 << 14, "a state needs some layers");
  layers.resize(count);
  for (Layer& layer : layers) layer.inputs.resize((shape.taps - 1) * shape.stride());
}

size_t Recurrent::bytes() const {
  size_t floats = 0;
  for (const Layer& l : layers) floats += shape.state_floats() + l.inputs.size() + l.mixed.size() + l.steps.size();
  return floats * sizeof(float);
}

Matrix scan(Device& device, const Matrix& gates, const Matrix& inputs, const Matrix& steps, const Mixer& mixer,
            const States& states, const Layout& layout, int layer, const Matrix* strengths) {
  const MixerShape& shape = mixer.shape;
  const int rows = int(layout.rows.size());
  const auto fits = [&](const Matrix& matrix, int columns) {
    return matrix.rows() == rows && matrix.columns() == columns;
  };
  require(fits(gates, shape.inner()) && fits(steps, shape.heads) &&
              (strengths ? shape.kind == MixerKind::deltanet && fits(*strengths, shape.heads)
                         : shape.kind == MixerKind::mamba2),
          "the scan's inputs do not match the mixer and the layout");
  const Nodes nodes(inputs, mixer, states, layout, layer);
  std::vector<Walk> walks;
  int slices = 0;
  for (const Span& span : layout.spans) slices = std::max(slices, walks.emplace_back(span).slices);

  Matrix out(rows, shape.inner());
  device.reserve_scratch(std::max(slices * shape.slice_floats(), size_t(out.stride())));
  device.pool.run(rows, [&](int r, int) { prepare(device.kernels, mixer, nodes, r, steps.row(r)); });
  device.pool.run(int(states.size()) * shape.heads, [&](int task, int thread) {
    const int i = task / shape.heads, head = task % shape.heads;
    const int old = int(layout.spans[i].parents.size()) - layout.spans[i].query_rows;  // Nodes of earlier passes.
    const auto scratch = [&](int index) { return device.scratch[thread].data<float>() + index * shape.slice_floats(); };
    for (int index = 0; index < shape.slices(); ++index) {
      const Slice slice{device.kernels, mixer, *nodes.layers[i], head, index};
      for (const auto [node, from, to, is_leaf] : walks[i].visits) {
        const float* source = from == kCommitted ? slice.committed() : scratch(from);
        const int row = nodes.first_rows[i] + node;
        if (node < old) {
          slice.advance(node, source, scratch(to));
        } else if (shape.kind == MixerKind::mamba2) {
          slice.mamba_step(node, source, scratch(to), out.row(row));
        } else {
          slice.delta_read(node, source, 1 / (1 + std::exp(-strengths->row(row)[head])), out.row(row));
          if (!is_leaf) slice.advance(node, source, scratch(to));
        }
      }
    }
  });
  device.pool.run(rows, [&](int r, int thread) {
    gate_and_norm(device.kernels, mixer, gates.row(r), out.row(r), device.scratch[thread].data<float>());
  });
  return out;
}

Matrix convolve(Device& device, const Matrix& inputs, const Mixer& mixer, const States& states, const Layout& layout,
                int layer) {
  require(mixer.shape.kind == MixerKind::convolution, "a mixer with a state must be scanned");
  const Nodes nodes(inputs, mixer, states, layout, layer);
  Matrix out(inputs.rows(), inputs.columns());
  device.pool.run(out.rows(), [&](int r, int) { nodes.convolve(device.kernels, r, Activation::none, out.row(r)); });
  return out;
}

void replay(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& recurrent,
            const std::vector<int>& path) {
  advance(device, mixers, recurrent, path, recurrent);
  for (Recurrent::Layer& layer : recurrent.layers) {
    layer.steps.clear();
    layer.mixed.clear();
    if (layer.mixed.capacity() > kNodesKept * recurrent.shape.stride()) layer.mixed.shrink_to_fit();
  }
}

Recurrent snapshot(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& recurrent,
                   const std::vector<int>& path) {
  require(!mixers.empty() && mixers[0], "each layer needs its mixer");
  Recurrent saved(*mixers[0], int(mixers.size()));
  advance(device, mixers, recurrent, path, saved);
  return saved;
}

}  // namespace drafttree
