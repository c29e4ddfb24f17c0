"""`Ops` on the C++ kernels. A row's bits never depend on the other rows, the threads or the cache's layout."""

import os
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

import drafttree.backends._native as _native
from drafttree.backends import forks
from drafttree.backends.machine import free_memory_bytes, usable_cores
from drafttree.backends.ops import (
    Activation,
    Cache,
    Floats,
    Ids,
    Layout,
    LogitParams,
    Matrix,
    Mixer,
    MixerWeights,
    Norm,
    Ranking,
    Recurrent,
    Row,
    Span,
    Weight,
)
from drafttree.errors import DrafttreeError
from drafttree.formats.tensors import BLOCKS, StoredTensor

KERNELS_VARIABLE = "DRAFTTREE_KERNELS"
QUANTIZED = {"int8": "q8_0", "int4": "q4_0"}


def choose_kernels() -> str:
    """The fastest kernels, or those that the environment names, provided that they pass their check."""
    names: list[str] = _native.supported_kernels()
    wanted = os.environ.get(KERNELS_VARIABLE) or names[0]
    if wanted not in names:
        raise DrafttreeError(f"{KERNELS_VARIABLE} is {wanted!r}; this processor can run: {', '.join(names)}.")
    for name in names[names.index(wanted) : -1]:
        fault = _native.self_check(name)
        if not fault:
            return name
        warnings.warn(f"The {name} kernels failed their check ({fault}); using slower ones.", stacklevel=2)
    return names[-1]


def decode(tensor: StoredTensor) -> NDArray[np.float32]:
    """The values of a matrix of any type."""
    return np.asarray(_native.decode((tensor.raw(), tensor.dtype, *tensor.shape)).numpy())


def _bytes_as(dtype: str, count: int) -> int:
    values, size = BLOCKS[dtype]
    return count * size // values


def _held_as(tensor: StoredTensor, format: str | None) -> str:
    """A tensor that is as small already keeps its values."""
    return min(tensor.dtype, QUANTIZED[format] if format else tensor.dtype, key=lambda dtype: _bytes_as(dtype, 256))


class NativeOps:
    formats = tuple(QUANTIZED)
    backend, remote, survives_fork = "native", False, True

    def __init__(self, threads: int | None = None) -> None:
        kernels, threads = choose_kernels(), threads or usable_cores()
        self.name = f"native ({kernels}, {threads} thread{'s' * (threads > 1)})"
        self._open = partial(_native.Device, kernels, threads)
        self._device = self._open()
        forks.watch(self)

    def after_fork(self) -> None:
        """Weights and caches outlive the device that made them."""
        self._device = self._open()

    def read_bandwidth(self, size_bytes: int) -> float:
        """Bytes per second."""
        return float(self._device.read_bandwidth(size_bytes))

    def multiply_rate(self, weight: Weight) -> float:
        """Multiply-adds per second, of the instruction that this weight's matmul uses, with nothing else to do."""
        return float(self._device.multiply_rate(weight))

    def free_bytes(self) -> int:
        return free_memory_bytes()

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        return _bytes_as(_held_as(tensor, format), tensor.count)

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Weight:
        biases = bias.floats().tolist() if bias else []
        return self._device.pack((tensor.raw(), tensor.dtype, *tensor.shape), _held_as(tensor, format), biases)

    def norm(self, weight: Floats, epsilon: float, centered: bool = False, bias: Floats | None = None) -> Norm:
        return _native.Norm(weight.tolist(), epsilon, centered, [] if bias is None else bias.tolist())

    def normalize(self, x: Matrix, norm: Norm) -> Matrix:
        return self._device.normalize(x, norm)

    def from_numpy(self, values: NDArray[np.float32]) -> Matrix:
        return _native.Matrix(values)

    def to_numpy(self, x: Matrix) -> NDArray[np.float32]:
        return np.asarray(x.numpy())

    def embed(self, weight: Weight, tokens: Sequence[int]) -> Matrix:
        return self._device.embed(weight, tokens)

    def add_positions(self, x: Matrix, scale: float, table: Weight, layout: Layout, offset: int) -> Matrix:
        return self._device.place(x, scale, table, layout, offset)

    def subset(self, weight: Weight, ids: Ids) -> Weight:
        return self._device.subset(weight, ids)

    def scatter_logits(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Matrix]]) -> Matrix:
        return self._device.spread(rows, vocabulary, pieces)

    def take(self, x: Matrix, rows: Sequence[int]) -> Matrix:
        return self._device.take(x, rows)

    def concat(self, parts: Sequence[Matrix], axis: int) -> Matrix:
        return parts[0] if len(parts) == 1 else _native.Matrix(np.concatenate([part.numpy() for part in parts], axis))

    def linear(
        self,
        x: Matrix,
        weight: Weight,
        norm: Norm = None,
        residual: Matrix = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> Matrix:
        return self._device.linear(x, weight, norm, residual, activation, scale)

    def linears(self, x: Matrix, weights: Sequence[Weight], norm: Norm = None) -> list[Matrix]:
        outputs: list[Matrix] = self._device.linears(x, weights, norm)
        return outputs

    def gated(self, x: Matrix, gate: Weight, up: Weight, norm: Norm = None, activation: Activation = "silu") -> Matrix:
        return self._device.gated(x, gate, up, norm, activation)

    def cache(self, layers: int, heads: int, head_size: int, half: bool) -> Cache:
        return _native.Cache(layers, heads, head_size, half)

    def grow(self, cache: Cache, pages: int) -> None:
        self._device.grow(cache, pages)

    def copy_slots(self, cache: Cache, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._device.copy_slots(cache, sources, targets)

    def layout(self, spans: Sequence[Span]) -> Layout:
        return _native.Layout(spans)

    def rotation(self, layout: Layout, frequencies: Sequence[float]) -> Matrix:
        return self._device.rotation(layout, frequencies)

    def attend(
        self,
        queries: Matrix,
        keys: Matrix,
        values: Matrix,
        rotation: Matrix,
        cache: Cache,
        layout: Layout,
        layer: int,
        scale: float,
        window: int = 0,
        query_norm: Norm = None,
        key_norm: Norm = None,
        bias: Matrix = None,
    ) -> Matrix:
        return self._device.attend(
            queries, keys, values, rotation, cache, layout, layer, scale, window, query_norm, key_norm, bias
        )

    def mixer(self, weights: MixerWeights) -> Mixer:
        matrices = map(self.from_numpy, (weights.convolution, weights.by_head))
        return _native.Mixer(weights.shape, *matrices, weights.norm.tolist(), weights.epsilon, *weights.step_limits)

    def recurrent(self, mixers: Sequence[Mixer]) -> Recurrent:
        return _native.Recurrent(mixers[0], len(mixers))

    def scan(
        self,
        gates: Matrix,
        inputs: Matrix,
        steps: Matrix,
        mixer: Mixer,
        states: Sequence[Recurrent],
        layout: Layout,
        layer: int,
    ) -> Matrix:
        return self._device.scan(gates, inputs, steps, mixer, states, layout, layer)

    def replay(self, mixers: Sequence[Mixer], state: Recurrent, path: Sequence[int]) -> None:
        self._device.replay(mixers, state, path)

    def rank(
        self, row: Row, rule: LogitParams, key: int, count: int, score_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        tokens, probs = self._device.rank(*row, _native.Rule(*rule), key, count, score_temperature)
        return tokens, probs

    def ranks(
        self, asked: Sequence[tuple[Row, LogitParams, int]], count: int, score_temperature: float = 0.0
    ) -> list[Ranking]:
        return [self.rank(*query, count, score_temperature) for query in asked]

    def probabilities(self, row: Row, rule: LogitParams) -> NDArray[np.float32]:
        return self.to_numpy(self._device.probabilities(*row, _native.Rule(*rule))).reshape(-1)

    def logprobs(self, row: Row, token: int, count: int) -> tuple[list[int], list[float]]:
        tokens, logprobs = self._device.logprobs(*row, token, count)
        return tokens, logprobs
