// Mamba-2 over a tree: one pass scores every node from one committed state, and replay keeps the accepted path.
#pragma once

#include "cache.h"
#include "linear.h"

namespace drafttree {

struct MixerShape {
  int heads, head_size, groups, state_size, taps;

  bool operator==(const MixerShape&) const = default;
  int inner() const { return heads * head_size; }
  int channels() const { return inner() + 2 * groups * state_size; }  // x, then B, then C.
  size_t stride() const { return round_up(channels(), kGroup); }
  int slices() const { return round_up(head_size, kSlice) / kSlice; }  // Per head.
  size_t slice_floats() const { return size_t(state_size) * kSlice; }
};

// One layer's weights, between its two projections.
struct Mixer {
  using Values = std::span<const float>;
  // `convolution` is [tap][channel], with the bias as a last tap. `by_head` is A, then dt's bias, then D.
  Mixer(MixerShape shape, const Matrix& convolution, const Matrix& by_head, Values norm, float epsilon,
        float least_step, float most_step);

  MixerShape shape;
  std::vector<float> convolution, rates, step_biases, skips;
  std::vector<Norm> norms;  // One per group.
  float least_step, most_step;
};

// One sequence's committed states, and what each tentative node would add to them. No node has a state of its own.
struct Recurrent {
  struct Layer {
    std::vector<float> state;   // [head][slice][state_size][kSlice]
    std::vector<float> inputs;  // [taps - 1 + nodes][stride]: the convolution's last committed inputs, then the nodes'.
    std::vector<float> mixed;   // [nodes][stride]: the convolution's outputs.
    std::vector<float> steps;   // [nodes][heads]: dt.
  };

  Recurrent(const Mixer& mixer, int layers);
  size_t bytes() const;

  MixerShape shape;
  std::vector<Layer> layers;
};

// Runs one layer's mixer over the layout's rows. `gates` (z) and the result are [rows][inner], `inputs` (x, B, C) is
// [rows][channels], and `steps` (dt) is [rows][heads]. `states` has one entry per span. The rows are recorded there as
// tentative nodes, and the committed state is left unchanged.
Matrix scan(Device& device, const Matrix& gates, const Matrix& inputs, const Matrix& steps, const Mixer& mixer,
            const std::vector<Recurrent*>& states, const Layout& layout, int layer);

// Advances every layer along a path of tentative nodes, and forgets the nodes.
void replay(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& recurrent,
            const std::vector<int>& path);

}  // namespace drafttree
