"""`Ops` on the C++ kernels. A row's bits never depend on the other rows, the threads or the cache's layout."""

# mypy: warn-return-any=False
# The extension has no stubs, and all that it returns is an opaque handle.

import copy
import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import drafttree.backends._native as _native
from drafttree.backends import forks
from drafttree.backends.machine import free_memory_bytes, processor_name, usable_cores
from drafttree.backends.ops import (
    Activation,
    AttentionOptions,
    CacheType,
    Experts,
    ExpertWeights,
    Floats,
    Ids,
    KvShape,
    Layout,
    Limits,
    LogitParams,
    Matrix,
    Mixer,
    MixerWeights,
    Norm,
    Ranking,
    Recurrent,
    RopeAngles,
    Rotation,
    Row,
    Span,
    Weight,
    index_by_shape,
)
from drafttree.backends.weight_layout import WeightLayout, choose_layout, forced_layout
from drafttree.errors import DrafttreeError
from drafttree.formats.tensors import BLOCKS, StoredTensor, grid_of

KERNELS_VARIABLE = "DRAFTTREE_KERNELS"
REBUILD = "To compile them, reinstall drafttree with DRAFTTREE_SETS=all and pip's --no-cache-dir."
QUANTIZED = {"int8": "q8_0", "int4": "q4_0"}

TUNED_WEIGHTS = 30_000_000  # A smaller model stays in the CPU's caches, where the layout hardly matters.
TRIAL_BYTES = 256 << 20  # The memory that layouts are timed on: more than those caches.


@cache
def _self_check(kernels: str) -> str:
    """What is wrong with a set of kernels, if anything. A process checks each set once."""
    return _native.self_check(kernels)


def choose_kernels() -> str:
    """The fastest kernels, or those that the environment names, provided that they pass their check."""
    names: list[str] = _native.supported_kernels()
    wanted = os.environ.get(KERNELS_VARIABLE) or names[0]
    runnable: list[str] = _native.runnable_kernels()
    if wanted not in runnable:
        raise DrafttreeError(f"{KERNELS_VARIABLE} is {wanted!r}; this processor can run: {', '.join(runnable)}.")
    if wanted not in names:
        raise DrafttreeError(f"{KERNELS_VARIABLE} is {wanted!r}, but this build lacks those kernels. {REBUILD}")
    if names[0] != runnable[0] and not os.environ.get(KERNELS_VARIABLE):
        warnings.warn(
            f"This build lacks the {runnable[0]} kernels, the fastest for this processor; using {wanted}. {REBUILD}",
            stacklevel=2,
        )
    for name in names[names.index(wanted) : -1]:
        fault = _self_check(name)
        if not fault:
            return name
        warnings.warn(f"The {name} kernels failed their check ({fault}); using slower ones.", stacklevel=2)
    return names[-1]


def _source(tensor: StoredTensor, raw: NDArray[np.uint8]) -> tuple[Any, ...]:
    """A matrix as the kernels take it."""
    return raw, tensor.dtype, *tensor.shape, tensor.factor, grid_of(tensor.dtype)


def decode(tensor: StoredTensor, rows: NDArray[np.uint8] | None = None) -> NDArray[np.float32]:
    """The values of a matrix of any type. Given the bytes of some `rows`, one below the other, only theirs."""
    if rows is not None:
        tensor = tensor.rows(0, len(rows))
    return np.asarray(_native.decode(_source(tensor, tensor.raw() if rows is None else rows.ravel())).numpy())


def _held_as(tensor: StoredTensor, format: str | None) -> str:
    """The type that a tensor has in memory: that of `format`, unless the stored type is no larger."""
    asked = QUANTIZED[format] if format else tensor.dtype
    return min(tensor.dtype, asked, key=lambda dtype: BLOCKS[dtype][1] / BLOCKS[dtype][0])


class NativeKvStore:
    """The layers of one C++ cache all have one shape, so this holds a cache per shape. All have the same pages."""

    def __init__(self, shapes: Sequence[KvShape], type: CacheType) -> None:
        self.caches = {shape: _native.Cache(layers, *shape, type) for shape, layers in Counter(shapes).items()}
        self.layers = [(self.caches[shape], index) for shape, index in index_by_shape(shapes)]
        self.page_bytes: int = sum(cache.page_bytes for cache in self.caches.values())


class TrimmedLogits(NamedTuple):
    """Rows of logits that stay in their pieces, so that ranking reads no token that a trimmed head left out."""

    rows: int
    vocabulary: int
    pieces: Sequence[tuple[int, int, Ids, Any]]  # The first row, the end of the rows, token ids, and their logits.

    def numpy(self) -> NDArray[np.float32]:
        whole = np.full((self.rows, self.vocabulary), -np.inf, np.float32)
        for first, end, ids, logits in self.pieces:
            whole[first:end, ids] = logits.numpy()
        return whole


def _segments(row: Row) -> list[tuple[Any, int, Ids | None]]:
    """A row's parts, as the kernels take them: logits, the row within those, and any token ids."""
    logits, number = row
    if not isinstance(logits, TrimmedLogits):
        return [(logits, number, None)]
    return [(piece, number - first, ids) for first, end, ids, piece in logits.pieces if first <= number < end]


class NativeOps:
    formats = tuple(QUANTIZED)
    kv_caches: tuple[str, ...] = ("int8",)
    backend = "native"
    remote = False
    limits = Limits()
    pending = None
    survives_fork = True

    def __init__(self, threads: int | None = None) -> None:
        kernels = choose_kernels()
        threads = threads or usable_cores()
        self.name = f"native ({kernels}, {threads} {'threads' if threads > 1 else 'thread'})"
        self.weight_layout = forced_layout() or WeightLayout()
        self._is_tunable = kernels != "portable"  # Those are bound by arithmetic, and would take a minute to time.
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

    def seconds(self) -> dict[str, float]:
        """The time so far in each kind of op. "parallel" is the part of it that the threads shared."""
        return self._device.seconds()

    def free_bytes(self) -> int:
        return free_memory_bytes()

    def tune(self, weights: int) -> None:
        is_worth_it = self._is_tunable and weights >= TUNED_WEIGHTS
        if is_worth_it and not forced_layout() and self.free_bytes() > 2 * TRIAL_BYTES:
            machine = f"{processor_name()}, {self.name}"
            self.weight_layout = choose_layout(machine, lambda trials: self._device.time_matmuls(trials, TRIAL_BYTES))

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        dtype = _held_as(tensor, format)
        size: int = tensor.count * _native.held_bytes(dtype) // 256
        return size * 3 // 4 if dtype == "bf16" and self.weight_layout.bf12 else size

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Weight:
        biases = bias.floats().tolist() if bias else []
        return self._device.pack(_source(tensor, tensor.raw()), _held_as(tensor, format), biases, self.weight_layout)

    def norm(self, weight: Floats, epsilon: float, centered: bool = False, bias: Floats | None = None) -> Norm:
        return _native.Norm(weight.tolist(), epsilon, centered, [] if bias is None else bias.tolist())

    def normalize(self, x: Matrix, norm: Norm) -> Matrix:
        return self._device.normalize(x, norm)

    def add_normed(self, x: Matrix, update: Matrix, norm: Norm, scale: float = 1.0) -> Matrix:
        return self._device.add_normed(x, update, norm, scale)

    def gate(self, values: Matrix, gates: Matrix, activation: Activation = "") -> Matrix:
        return self._device.gate(values, gates, activation)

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

    def scatter_logits(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Any]]) -> Matrix:
        placed = [(first, first + logits.rows, ids, logits) for first, ids, logits in pieces]
        return cast(Matrix, TrimmedLogits(rows, vocabulary, placed))

    def take(self, x: Matrix, rows: Sequence[int]) -> Matrix:
        return self._device.take(x, rows)

    def columns(self, x: Matrix, first: int, count: int) -> Matrix:
        return self._device.columns(x, first, count)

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

    def linears(
        self,
        x: Matrix,
        weights: Sequence[Weight],
        norm: Norm | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> list[Matrix]:
        return self._device.linears(x, weights, norm, activation, scale)

    def gated(
        self, x: Matrix, gate: Weight, up: Weight, norm: Norm | None = None, activation: Activation = "silu"
    ) -> Matrix:
        return self._device.gated(x, gate, up, norm, activation)

    def experts(self, weights: ExpertWeights) -> Experts:
        *matrices, activation, (active, sigmoid, normalized, bias, scales) = weights
        by_expert = (np.broadcast_to(values, len(weights.ups)).tolist() for values in (bias, scales))
        return _native.Experts(*matrices, activation, active, sigmoid, normalized, *by_expert)

    def mix_experts(self, x: Matrix, logits: Matrix, experts: Experts, residual: Matrix | None = None) -> Matrix:
        return self._device.mix_experts(x, logits, experts, residual)

    def kv_store(self, shapes: Sequence[KvShape], type: CacheType) -> NativeKvStore:
        return NativeKvStore(shapes, type)

    def grow(self, store: Any, pages: int) -> None:
        for each in store.caches.values():
            self._device.grow(each, pages)

    def copy_slots(self, store: Any, sources: Sequence[int], targets: Sequence[int]) -> None:
        for each in store.caches.values():
            self._device.copy_slots(each, sources, targets)

    def layout(self, spans: Sequence[Span]) -> Layout:
        return _native.Layout(spans)

    def rotation(self, layout: Layout, angles: RopeAngles) -> Rotation:
        return self._device.rotation(layout, *angles)

    def write_kv(
        self,
        keys: Matrix,
        values: Matrix,
        store: Any,
        layer: int,
        layout: Layout,
        rotation: Rotation | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        cache, index = store.layers[layer]
        self._device.attend(
            None, keys, values, rotation, cache, layout, index, *AttentionOptions(1.0, key_norm=key_norm)
        )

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
        return self._device.attend(queries, keys, values, rotation, cache, layout, index, *options)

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
        strengths: Matrix | None = None,
    ) -> Matrix:
        return self._device.scan(gates, inputs, steps, mixer, states, layout, layer, strengths)

    def convolve(self, inputs: Matrix, mixer: Mixer, states: Sequence[Recurrent], layout: Layout, layer: int) -> Matrix:
        return self._device.convolve(inputs, mixer, states, layout, layer)

    def replay(self, mixers: Sequence[Mixer], state: Recurrent, path: Sequence[int]) -> None:
        self._device.replay(mixers, state, path)

    def snapshot(self, mixers: Sequence[Mixer], state: Recurrent, path: Sequence[int]) -> Recurrent:
        return self._device.snapshot(mixers, state, path)

    def record(self, function: Callable[..., Sequence[Matrix]], inputs: int) -> Callable[..., Sequence[Matrix]]:
        recording = _native.Recording()
        recorder = copy.copy(self)
        recorder._device = recording  # It has the device's methods, and takes their calls down.
        recording.finish(function(recorder, *[recording.input() for _ in range(inputs)]))
        return lambda *values: self._device.run(recording, *values)

    def rank(
        self, row: Row, rule: LogitParams, key: int, count: int, score_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        return self.ranks([(row, rule, key)], count, score_temperature)[0]

    def ranks(
        self, asked: Sequence[tuple[Row, LogitParams, int]], count: int, score_temperature: float = 0.0
    ) -> list[Ranking]:
        queries = [(_segments(row), _native.Rule(*rule), key) for row, rule, key in asked]
        return self._device.rank(queries, count, score_temperature)

    def probabilities(self, row: Row, rule: LogitParams) -> NDArray[np.float32]:
        return self.to_numpy(self._device.probabilities(_segments(row), _native.Rule(*rule))).reshape(-1)

    def logprobs(self, row: Row, token: int, count: int) -> tuple[list[int], list[float]]:
        tokens, logprobs = self._device.logprobs(*row, token, count)
        return tokens, logprobs
