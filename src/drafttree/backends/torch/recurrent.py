"""Mamba-2 over a tree, in STree's form: transitions are diagonal, so their product is the exponential of a sum."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drafttree.backends.ops import MixerWeights
from drafttree.backends.torch.attention import TorchTree
from drafttree.backends.torch.transfer import upload


class Layer(NamedTuple):
    """One sequence's state in one Mamba layer."""

    state: Tensor  # [head, head_size, state_size], as committed.
    inputs: Tensor  # [taps - 1 + nodes, channels]: the convolution's last committed inputs, then those of the nodes.
    mixed: Tensor  # [nodes, channels]: the convolution's output.
    steps: Tensor  # [nodes, heads]: dt.


@dataclass
class TorchRecurrent:
    layers: list[Layer]  # No tensor is ever changed in place.

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer)

    def copy(self) -> "TorchRecurrent":
        return TorchRecurrent(list(self.layers))

    def tolist(self) -> list[float]:
        return torch.cat([tensor.flatten() for layer in self.layers for tensor in layer[:2]]).tolist()


class TorchMixer:
    def __init__(self, weights: MixerWeights, device: torch.device) -> None:
        self._shape = weights.shape
        self._epsilon = weights.epsilon
        self._limits = weights.step_limits
        self._convolution, self._norm = (torch.tensor(x, device=device) for x in (weights.convolution, weights.norm))
        self._rates, self._step_biases, self._skips = torch.tensor(weights.by_head, device=device)

    def start(self) -> Layer:
        shape = self._shape
        zeros = self._norm.new_zeros
        channels = self._convolution.shape[1]
        state = zeros(shape.heads, shape.head_size, shape.state_size)
        return Layer(state, zeros(shape.taps - 1, channels), zeros(0, channels), zeros(0, shape.heads))

    def keep(self, layer: Layer, tree: TorchTree, inputs: Tensor, steps: Tensor) -> Layer:
        """Adds this pass's nodes. Each is convolved with its nearest ancestors, and then the last committed rows."""
        history = self._shape.taps - 1
        before = np.array([*range(-1, history - 1), *(history + parent for parent in tree.parents)])
        windows = [np.arange(len(before) - tree.query_rows, len(before))]
        for _ in range(history):
            windows.insert(0, before[windows[0]])
        inputs = torch.cat([layer.inputs, inputs.float()])
        taps = inputs[upload([np.stack(windows, 1)], inputs.device)[0]]
        mixed = functional.silu((taps * self._convolution[:-1]).sum(1) + self._convolution[-1])
        steps = functional.softplus(steps.float() + self._step_biases).clamp(*self._limits)
        return Layer(layer.state, inputs, torch.cat([layer.mixed, mixed]), torch.cat([layer.steps, steps]))

    def _split(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x, B and C, each as [node, head, ...]."""
        heads, size, groups, state_size, _ = self._shape
        vectors = mixed[:, heads * size :].view(-1, 2, groups, state_size).repeat_interleave(heads // groups, 2)
        return mixed[:, : heads * size].view(-1, heads, size), vectors[:, 0], vectors[:, 1]

    def scan(self, layer: Layer, tree: TorchTree) -> Tensor:
        """The recurrence's output for this pass's nodes: [rows, heads * head_size]."""
        x, writes, reads = self._split(layer.mixed)
        rows = slice(len(tree.parents) - tree.query_rows, None)
        decay = tree.ancestors.float() @ (layer.steps * self._rates)  # [nodes, heads]: log decay since the root.
        # Across branches the difference can be large and positive, so the mask comes before the exponential.
        between = (decay[rows, None] - decay).masked_fill(~tree.ancestors[rows, :, None], -torch.inf).exp()
        weights = between * torch.einsum("ihs,jhs->ijh", reads[rows], writes) * layer.steps
        old = decay[rows, :, None].exp() * torch.einsum("hps,ihs->ihp", layer.state, reads[rows])
        return torch.flatten(old + torch.einsum("ijh,jhp->ihp", weights, x) + self._skips[:, None] * x[rows], 1)

    def finish(self, values: Tensor, gates: Tensor) -> Tensor:
        groups = (values * functional.silu(gates.float())).view(len(values), self._shape.groups, -1)
        return (functional.rms_norm(groups, groups.shape[-1:], eps=self._epsilon).flatten(1) * self._norm).to(
            gates.dtype
        )

    def replay(self, layer: Layer, path: Tensor) -> Layer:
        x, writes, _ = self._split(layer.mixed[path])
        steps = layer.steps[path]
        history = self._shape.taps - 1
        logs = steps * self._rates
        weights = (logs.flip(0).cumsum(0).flip(0) - logs).exp() * steps
        state = logs.sum(0).exp()[:, None, None] * layer.state + torch.einsum(
            "jhp,jhs->hps", weights[..., None] * x, writes
        )
        latest = torch.cat([layer.inputs[:history], layer.inputs[history + path]])[len(path) :]
        return Layer(state, latest.clone(), layer.mixed[:0].clone(), layer.steps[:0].clone())
