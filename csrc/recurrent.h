// Recurrent layers over a tree: one pass scores every node from one committed state, and replay keeps the accepted
// path.
#pragma once

#include "cache.h"
#include "linear.h"

namespace drafttree {

// All begin with a causal convolution. Per head, with a state S of [state_size][head_size]:
//
//   mamba2       S = decay * S + B (dt x)^T                                          out = S^T C + D x
//   deltanet     S = decay * S + k delta^T, where delta = beta (v - decay * S^T k)   out = S^T q
//   convolution  has no state beside the convolution's last inputs, and no activation
enum class MixerKind { mamba2, deltanet, convolution };

MixerKind parse_mixer_kind(const std::string& name);

// The heads of a group share B and C, or the key and the query.
struct MixerShape {
  int heads, head_size, groups, state_size, taps;
  MixerKind kind = MixerKind::mamba2;
  bool interleaved = false;  // Whether head h is in group h % groups. Otherwise a group's heads are neighbours.

  bool operator==(const MixerShape&) const = default;
  int inner() const { return heads * head_size; }
  int channels() const { return inner() + 2 * groups * state_size; }  // x, B and C; or q, k and v.
  int group_of(int head) const { return interleaved ? head % groups : head / (heads / groups); }
  size_t stride() const { return round_up(channels(), kGroup); }
  int slices() const { return state_size ? round_up(head_size, kSlice) / kSlice : 0; }  // Per head.
  size_t slice_floats() const { return size_t(state_size) * kSlice; }
  size_t state_floats() const { return slice_floats() * slices() * heads; }
};

// One layer's weights, between its two projections.
struct Mixer {
  using Values = std::span<const float>;
  // `convolution` is [tap][channel], with the bias as a last tap. `by_head` is A, then dt's bias, then D.
  Mixer(MixerShape shape, const Matrix& convolution, const Matrix& by_head, Values norm, float epsilon,
        float least_step, float most_step);

  MixerShape shape;
  std::vector<float> convolution, rates, step_biases, skips;
  std::vector<Norm> norms;  // One per group in Mamba-2, and one per head in DeltaNet.
  float least_step, most_step;
  std::vector<float> zeros;  // A slice of the state before the first token.
};

// One sequence's committed states, and what each tentative node would add to them. No node has a state of its own.
struct Recurrent {
  struct Layer {
    std::vector<float> state;   // [head][slice][state_size][kSlice]. Empty before the first token.
    std::vector<float> inputs;  // [taps - 1 + nodes][stride]: the convolution's last committed inputs, then the nodes'.
    std::vector<float> mixed;   // [nodes][stride]: the convolution's outputs. DeltaNet replaces each v with its delta.
    std::vector<float> steps;   // [nodes][heads]: dt.
  };

  Recurrent(const Mixer& mixer, int layers);
  size_t bytes() const;

  MixerShape shape;
  std::vector<Layer> layers;
};

using States = std::vector<Recurrent*>;  // One for each span of a layout.

// Runs one layer's mixer over the layout's rows. `gates` (z) and the result are [rows][inner], `inputs` is
// [rows][channels], and `steps` (dt) and DeltaNet's `strengths` (beta before its sigmoid) are [rows][heads].
// The rows are recorded in `states` as tentative nodes, and the committed state is left unchanged.
Matrix scan(Device& device, const Matrix& gates, const Matrix& inputs, const Matrix& steps, const Mixer& mixer,
            const States& states, const Layout& layout, int layer, const Matrix* strengths = nullptr);

// The same for a mixer that is only a convolution.
Matrix convolve(Device& device, const Matrix& inputs, const Mixer& mixer, const States& states, const Layout& layout,
                int layer);

// Advances every layer along a path of tentative nodes, and forgets the nodes.
void replay(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& recurrent,
            const std::vector<int>& path);

// The state that `replay` would leave, as a new one.
Recurrent snapshot(Device& device, const std::vector<const Mixer*>& mixers, Recurrent& recurrent,
                   const std::vector<int>& path);

}  // namespace drafttree
