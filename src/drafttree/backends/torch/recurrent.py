"""Recurrent layers over a tree, in STree's form: a product of decays is the exponential of a sum over ancestors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drafttree.backends.ops import MixerWeights
from drafttree.backends.torch.attention import TorchTree
from drafttree.backends.torch.transfer import upload

UNIT_EPSILON = 1e-6  # Under the root, where DeltaNet gives keys and queries unit length.


class Layer(NamedTuple):
    """One sequence's state in one layer. Node j would add updates[j] writes[j]^T to its parent's decayed state."""

    state: Tensor  # [heads, head_size, state_size], as committed.
    inputs: Tensor  # [taps - 1 + nodes, channels]: the convolution's last committed inputs, then those of the nodes.
    updates: Tensor  # [nodes, heads, head_size]: dt * x, or the delta.
    writes: Tensor  # [nodes, groups, state_size]: B, or the key.
    log_decays: Tensor  # [nodes, heads]


@dataclass
class TorchRecurrent:
    layers: list[Layer]  # No tensor is ever changed in place.

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer)

    def tolist(self) -> list[float]:
        return torch.cat([tensor.flatten() for layer in self.layers for tensor in layer[:2]]).tolist()


class TorchConvolution:
    """A causal convolution along each node's ancestors."""

    def __init__(self, weights: MixerWeights, device: torch.device) -> None:
        self._shape = weights.shape
        self._convolution = torch.tensor(weights.convolution, device=device)

    def start(self) -> Layer:
        heads, head_size, groups, state_size, taps, *_ = self._shape
        zeros = self._convolution.new_zeros
        committed = zeros(heads, head_size, state_size), zeros(taps - 1, self._convolution.shape[1])
        return Layer(*committed, zeros(0, heads, head_size), zeros(0, groups, state_size), zeros(0, heads))

    def convolve(self, layer: Layer, tree: TorchTree, inputs: Tensor) -> tuple[Layer, Tensor]:
        """Adds this pass's nodes. Each is convolved with its nearest ancestors, and then the last committed rows."""
        history = self._shape.taps - 1
        before = np.array([*range(-1, history - 1), *(history + parent for parent in tree.parents)])
        windows = [np.arange(len(before) - tree.query_rows, len(before))]
        for _ in range(history):
            windows.insert(0, before[windows[0]])
        inputs = torch.cat([layer.inputs, inputs.float()])
        taps = inputs[upload([np.stack(windows, 1)], inputs.device)[0]]
        return layer._replace(inputs=inputs), (taps * self._convolution[:-1]).sum(1) + self._convolution[-1]

    def replay(self, layer: Layer, path: Tensor) -> Layer:
        history = self._shape.taps - 1
        latest = torch.cat([layer.inputs[:history], layer.inputs[history + path]])[len(path) :]
        return Layer(layer.state, latest.clone(), *(nodes[:0].clone() for nodes in layer[2:]))


class TorchScan(TorchConvolution, ABC):
    """A convolution, and then a state for each head that decays and gains one outer product per token."""

    def __init__(self, weights: MixerWeights, device: torch.device) -> None:
        super().__init__(weights, device)
        self._epsilon = weights.epsilon
        self._limits = weights.step_limits
        self._norm = torch.tensor(weights.norm, device=device)
        self._rates, self._step_biases, self._skips = torch.tensor(weights.by_head, device=device)
        heads, groups = torch.arange(self._shape.heads, device=device), self._shape.groups
        self._group_of = heads % groups if self._shape.interleaved else heads // (len(heads) // groups)

    @abstractmethod
    def scan(self, layer: Layer, tree: TorchTree, inputs: Tensor, by_head: Tensor) -> tuple[Layer, Tensor]:
        """Adds this pass's nodes, and gives their results, [rows, heads, head_size]. `by_head` is dt, then any beta."""

    @abstractmethod
    def finish(self, values: Tensor, gates: Tensor) -> Tensor:
        """The gate and the norm."""

    def _dt(self, steps: Tensor) -> Tensor:
        return functional.softplus(steps.float() + self._step_biases).clamp(*self._limits)

    def _normed(self, values: Tensor, parts: int) -> Tensor:
        values = values.reshape(len(values), parts, -1)
        return functional.rms_norm(values, values.shape[-1:], eps=self._epsilon).flatten(1) * self._norm

    def _with_nodes(self, layer: Layer, writes: Tensor, dt: Tensor) -> Layer:
        log_decays = torch.cat([layer.log_decays, dt * self._rates])
        return layer._replace(writes=torch.cat([layer.writes, writes]), log_decays=log_decays)

    def _read(self, layer: Layer, tree: TorchTree, reads: Tensor) -> tuple[Tensor, Tensor]:
        """What this pass's nodes get by reading their states with `reads`, [rows, groups, state_size].

        That is a part from the committed state, [rows, heads, head_size], plus each ancestor's update times a weight,
        [rows, nodes, heads].
        """
        rows = slice(len(tree.parents) - tree.query_rows, None)
        decay = tree.ancestors.float() @ layer.log_decays  # [nodes, heads]: log decay since the root.
        # Across branches the difference can be large and positive, so the mask comes before the exponential.
        between = (decay[rows, None] - decay).masked_fill(~tree.ancestors[rows, :, None], -torch.inf).exp()
        weights = between * torch.einsum("igs,jgs->ijg", reads, layer.writes)[..., self._group_of]
        return decay[rows, :, None].exp() * torch.einsum("hps,ihs->ihp", layer.state, reads[:, self._group_of]), weights

    def _results(self, layer: Layer, tree: TorchTree, reads: Tensor) -> Tensor:
        committed, weights = self._read(layer, tree, reads)
        return committed + torch.einsum("ijh,jhp->ihp", weights, layer.updates)

    def replay(self, layer: Layer, path: Tensor) -> Layer:
        logs = layer.log_decays[path]
        updates = (logs.flip(0).cumsum(0).flip(0) - logs).exp()[..., None] * layer.updates[path]
        added = torch.einsum("jhp,jhs->hps", updates, layer.writes[path][:, self._group_of])
        return super().replay(layer, path)._replace(state=logs.sum(0).exp()[:, None, None] * layer.state + added)


class TorchMamba2(TorchScan):
    def scan(self, layer: Layer, tree: TorchTree, inputs: Tensor, by_head: Tensor) -> tuple[Layer, Tensor]:
        heads, head_size, groups, state_size, *_ = self._shape
        layer, mixed = self.convolve(layer, tree, inputs)
        mixed = functional.silu(mixed)
        x = mixed[:, : heads * head_size].view(-1, heads, head_size)
        writes, reads = mixed[:, heads * head_size :].view(-1, 2, groups, state_size).unbind(1)
        dt = self._dt(by_head)
        layer = self._with_nodes(layer, writes, dt)._replace(updates=torch.cat([layer.updates, dt[..., None] * x]))
        return layer, self._results(layer, tree, reads) + self._skips[:, None] * x

    def finish(self, values: Tensor, gates: Tensor) -> Tensor:
        return self._normed(values.flatten(1) * functional.silu(gates), self._shape.groups)


class TorchDeltaNet(TorchScan):
    def scan(self, layer: Layer, tree: TorchTree, inputs: Tensor, by_head: Tensor) -> tuple[Layer, Tensor]:
        heads, head_size, groups, state_size, *_ = self._shape
        layer, mixed = self.convolve(layer, tree, inputs)
        mixed = functional.silu(mixed)
        vectors = mixed[:, : 2 * groups * state_size].view(-1, 2, groups, state_size)
        queries, keys = (vectors * (vectors.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()).unbind(1)
        values = mixed[:, 2 * groups * state_size :].view(-1, heads, head_size)
        layer = self._with_nodes(layer, keys, self._dt(by_head[:, :heads]))

        # A node's delta depends on its ancestors' deltas. Parents come before children, so the system is triangular.
        beta, old = by_head[:, heads:].float().sigmoid(), len(layer.updates)
        committed, weights = self._read(layer, tree, keys)
        known = beta[..., None] * (values - committed - torch.einsum("ijh,jhp->ihp", weights[:, :old], layer.updates))
        system = (beta[:, None] * weights[:, old:]).permute(2, 0, 1)
        deltas = torch.linalg.solve_triangular(system, known.transpose(0, 1), upper=False, unitriangular=True)
        layer = layer._replace(updates=torch.cat([layer.updates, deltas.transpose(0, 1)]))
        return layer, self._results(layer, tree, queries * state_size**-0.5)

    def finish(self, values: Tensor, gates: Tensor) -> Tensor:
        return self._normed(values, self._shape.heads) * functional.silu(gates)


MIXERS: dict[str, type[TorchConvolution]] = {
    "convolution": TorchConvolution,
    "mamba2": TorchMamba2,
    "deltanet": TorchDeltaNet,
}
