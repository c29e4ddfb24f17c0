"""`Ops` on the C++ kernels. A row's bits never depend on the other rows, the threads or the cache's layout."""

# mypy: warn-return-any=False
# The extension has no stubs, and all that it returns is an opaque handle.

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import drafttree.backends._native as _native
from drafttree.backends import forks
from drafttree.backends.machine import free_memory_bytes, usable_cores
from drafttree.backends.ops import (
    Activation,
    AttentionOptions,
    Floats,
    Ids,
    KvShape,
    Layout,
    LogitParams,
    Matrix,
    Mixer,
    MixerWeights,
    Norm,
    Ranking,
    Recurrent,
    Rotation,
    Row,
    Span,
    Weight,
    index_by_shape,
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
    """The type that a tensor has in memory: that of `format`, unless the stored type is no larger."""
    return min(tensor.dtype, QUANTIZED[format] if format else tensor.dtype, key=lambda dtype: _bytes_as(dtype, 256))


class NativeKvStore:
    """The layers of one C++ cache all have one shape, so this holds a cache per shape. All have the same pages."""

    def __init__(self, shapes: Sequence[KvShape], half: bool) -> None:
        self.caches = {shape: _native.Cache(layers, *shape, half) for shape, layers in Counter(shapes).items()}
        self.layers = [(self.caches[shape], index) for shape, index in index_by_shape(shapes)]
        self.page_bytes: int = sum(cache.page_bytes for cache in self.caches.values())


class NativeOps:
    formats = tuple(QUANTIZED)
    backend = "native"
    remote = False
    survives_fork = True

    def __init__(self, threads: int | None = None) -> None:
        kernels = choose_kernels()
        threads = threads or usable_cores()
        self.name = f"native ({kernels}, {threads} {'threads' if threads > 1 else 'thread'})"
        self._open = partial(_native.Device, kernels, threads)
        self._device = self._open()
        forks.watch(self)

    def after_fork(self) -> None:
        """Starts a new thread pool in a forked child. Weights and caches do not belong to a pool, and stay valid."""
        self._device = self._open()

    def read_bandwidth(self, size_bytes: int) -> float:
        """Measures how many bytes per second the threads can read from memory."""
        return float(self._device.read_bandwidth(size_bytes))

    def multiply_rate(self, weight: Weight) -> float:
        """Measures the peak multiply-adds per second of the instruction that this weight's matmul uses."""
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

    def to_numpy(self, x: Any) -> NDArray[np.float32]:
        return np.asarray(x.numpy())

    def embed(self, weight: Weight, tokens: Sequence[int]) -> Matrix:
        return self._device.embed(weight, tokens)

    def add_positions(self, x: Matrix, scale: float, table: Weight | None, layout: Layout, offset: int) -> Matrix:
        return self._device.place(x, scale, table, layout, offset)

    def subset(self, weight: Weight, ids: Ids) -> Weight:
        return self._device.subset(weight, ids)

    def scatter_logits(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Matrix]]) -> Matrix:
        return self._device.spread(rows, vocabulary, pieces)

    def take(self, x: Matrix, rows: Sequence[int]) -> Matrix:
        return self._device.take(x, rows)

    def concat(self, parts: Sequence[Any], axis: int) -> Matrix:
        return parts[0] if len(parts) == 1 else _native.Matrix(np.concatenate([part.numpy() for part in parts], axis))

    def linear(
        self,
        x: Matrix,
        weight: Weight,
        norm: Norm | None = None,
        residual: Matrix | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> Matrix:
        return self._device.linear(x, weight, norm, residual, activation, scale)

    def linears(self, x: Matrix, weights: Sequence[Weight], norm: Norm | None = None) -> list[Matrix]:
        return self._device.linears(x, weights, norm)

    def gated(
        self, x: Matrix, gate: Weight, up: Weight, norm: Norm | None = None, activation: Activation = "silu"
    ) -> Matrix:
        return self._device.gated(x, gate, up, norm, activation)

    def kv_store(self, shapes: Sequence[KvShape], half: bool) -> NativeKvStore:
        return NativeKvStore(shapes, half)

    def grow(self, store: Any, pages: int) -> None:
        for cache in store.caches.values():
            self._device.grow(cache, pages)

    def copy_slots(self, store: Any, sources: Sequence[int], targets: Sequence[int]) -> None:
        for cache in store.caches.values():
            self._device.copy_slots(cache, sources, targets)

    def layout(self, spans: Sequence[Span]) -> Layout:
        return _native.Layout(spans)

    def rotation(self, layout: Layout, frequencies: Sequence[float]) -> Rotation:
        return self._device.rotation(layout, frequencies)

    def write_kv(
        self, keys: Matrix, values: Matrix, store: Any, layer: int, layout: Layout, rotation: Rotation | None = None
    ) -> None:
        cache, index = store.layers[layer]
        self._device.attend(None, keys, values, rotation, cache, layout, index, *AttentionOptions(scale=1.0))

    def attend(
        self,
        queries: Matrix,
        store: Any,
        layer: int,
        layout: Layout,
        options: AttentionOptions,
        rotation: Rotation | None = None,
        new_kv: tuple[Matrix, Matrix] | None = None,
    ) -> Matrix:
        cache, index = store.layers[layer]
        keys, values = new_kv or (None, None)
        scale, window, query_norm, key_norm, bias = options
        return self._device.attend(
            queries, keys, values, rotation, cache, layout, index, scale, window, query_norm, key_norm, bias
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
