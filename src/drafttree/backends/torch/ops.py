"""`Ops` on torch. Exact up to rounding: a row's last bits may depend on the rows beside it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from drafttree.backends.machine import free_memory_bytes
from drafttree.backends.native import decode
from drafttree.backends.ops import (
    Activation,
    AttentionOptions,
    CacheType,
    ExpertWeights,
    Floats,
    Ids,
    KvShape,
    Limits,
    LogitParams,
    MixerWeights,
    Ops,
    PendingTokens,
    Ranking,
    RopeAngles,
    Row,
    Span,
)
from drafttree.backends.torch import sampling
from drafttree.backends.torch.attention import TorchKvStore, TorchLayout, TorchRotation
from drafttree.backends.torch.experts import TorchExperts
from drafttree.backends.torch.recurrent import MIXERS, TorchConvolution, TorchRecurrent, TorchScan
from drafttree.backends.torch.transfer import upload
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.tensors import StoredTensor
from drafttree.params import check_integer

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

Linear = tuple[Tensor, Tensor | None]  # Matrix and bias


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float
    centered: bool
    bias: Tensor | None


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "softcap": torch.tanh,
    "relu2": lambda x: functional.relu(x).square(),
    "clamped_swiglu": lambda x: functional.silu(1.702 * x.clamp(max=7)) / 1.702,
}


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


class TorchOps:
    """Computes in fp32 on the CPU, and in the checkpoint's own type on a GPU. Quantized weights become floats."""

    backend = "torch"
    survives_fork = False  # A child hangs in OpenMP, or fails in CUDA.
    formats: tuple[str, ...] = ()
    kv_caches: tuple[str, ...] = ()
    limits = Limits()
    pending: PendingTokens | None = None

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        try:
            self.device = torch.device(best_device() if device == "auto" else device)
            torch.zeros(1, device=self.device).item()
        except Exception as error:  # Its type depends on the device and on how torch was built.
            raise DrafttreeError(
                f"torch cannot use the device {device!r} ({first_line(error)}); use 'auto', 'cpu', 'cuda' or 'mps'."
            ) from error
        if threads is not None:
            torch.set_num_threads(check_integer("threads", threads, 1, 1024))
        self.name = f"torch ({self.device})"
        self.remote = self.device.type != "cpu"
        self._frequencies: dict[tuple[float, ...], Tensor] = {}

    def as_ops(self) -> Ops:
        """Itself, typed so that its tensors are opaque handles."""
        return cast(Ops, self)

    def dtype(self, stored: str) -> torch.dtype:
        """The type to compute in, for a tensor that is stored as `stored`."""
        return torch.float32 if self.device.type == "cpu" else DTYPES.get(stored, torch.float16)

    def _load(self, tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
        if len(tensor.shape) == 1:
            values = torch.from_numpy(tensor.floats())
        elif tensor.dtype in DTYPES and tensor.factor == 1:
            values = torch.from_numpy(np.array(tensor.raw())).view(DTYPES[tensor.dtype]).reshape(tensor.shape)
        else:
            values = torch.tensor(decode(tensor))
        return values.to(self.device, dtype)

    def free_bytes(self) -> int:
        if self.device.type != "cuda":
            return free_memory_bytes()
        torch.cuda.empty_cache()  # What torch keeps of a closed model is free too.
        return torch.cuda.mem_get_info(self.device)[0]

    def tune(self, weights: int) -> None:
        pass

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        return tensor.count * self.dtype(tensor.dtype).itemsize

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Linear:
        dtype = self.dtype(tensor.dtype)
        return self._load(tensor, dtype), self._load(bias, dtype) if bias else None

    def norm(self, weight: Floats, epsilon: float, centered: bool = False, bias: Floats | None = None) -> Norm:
        return Norm(self.from_numpy(weight), epsilon, centered, None if bias is None else self.from_numpy(bias))

    def normalize(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        values = x.float() - x.float().mean(-1, keepdim=True) if norm.centered else x.float()
        values = functional.rms_norm(values, x.shape[-1:], norm.weight, norm.epsilon)
        return (values if norm.bias is None else values + norm.bias).to(x.dtype)

    def add_normed(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        return (x + self.normalize(update, norm)) * scale

    def gate(self, values: Tensor, gates: Tensor, activation: Activation = "") -> Tensor:
        runs = torch.unflatten(values, 1, (gates.shape[1], -1))
        return torch.flatten(runs * ACTIVATIONS[activation](gates)[..., None], 1)

    def from_numpy(self, values: NDArray[np.float32]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.float().cpu().numpy()

    def embed(self, weight: Linear, tokens: Sequence[int]) -> Tensor:
        return self.take(weight[0], tokens)

    def add_positions(self, x: Tensor, scale: float, table: Linear | None, layout: TorchLayout, offset: int) -> Tensor:
        return x * scale + (table[0][(layout.positions + offset).clamp(max=len(table[0]) - 1)] if table else 0)

    def subset(self, weight: Linear, ids: Ids) -> Linear:
        (rows,) = upload([ids], self.device)
        return weight[0][rows], None if weight[1] is None else weight[1][rows]

    def scatter_logits(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Tensor]]) -> Tensor:
        out = torch.full((rows, vocabulary), -torch.inf, device=self.device)
        for first_row, ids, logits in pieces:
            out[first_row : first_row + len(logits), upload([ids], self.device)[0]] = logits.float()
        return out

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x[upload([rows], self.device)[0]]

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> Tensor:
        out = functional.linear(self.normalize(x, norm).to(weight[0].dtype), *weight)
        out = ACTIVATIONS[activation](out / scale if activation == "softcap" else out)
        out = out if scale == 1 else out * scale
        return out if residual is None else residual + out

    def linears(
        self,
        x: Tensor,
        weights: Sequence[Linear],
        norm: Norm | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> list[Tensor]:
        x = self.normalize(x, norm)
        return [self.linear(x, weight, None, None, activation, scale) for weight in weights]

    def gated(
        self, x: Tensor, gate: Linear, up: Linear, norm: Norm | None = None, activation: Activation = "silu"
    ) -> Tensor:
        gates, values = self.linears(x, (gate, up), norm)
        return ACTIVATIONS[activation](gates) * (values.clamp(-7, 7) + 1 if activation == "clamped_swiglu" else values)

    def experts(self, weights: ExpertWeights) -> TorchExperts:
        return TorchExperts(weights, self.device)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: TorchExperts, residual: Tensor | None = None) -> Tensor:
        gates, ups, downs, activation, _ = cast(Any, experts.weights)  # Its handles are our types.

        def mlp(rows: Tensor, expert: int) -> Tensor:
            if gates:
                return self.linear(self.gated(rows, gates[expert], ups[expert], None, activation), downs[expert])
            return self.linear(self.linear(rows, ups[expert], activation=activation), downs[expert])

        mixed = experts.mix(x, logits, mlp)
        return mixed if residual is None else residual + mixed

    def kv_store(self, shapes: Sequence[KvShape], type: CacheType) -> TorchKvStore:
        return TorchKvStore(shapes, self.dtype(type), self.device)

    def grow(self, store: TorchKvStore, pages: int) -> None:
        store.grow(pages)

    def copy_slots(self, store: TorchKvStore, sources: Sequence[int], targets: Sequence[int]) -> None:
        store.copy(*upload([sources, targets], self.device))

    def layout(self, spans: Sequence[Span]) -> TorchLayout:
        return TorchLayout(spans, self.device)

    def rotation(self, layout: TorchLayout, angles: RopeAngles) -> TorchRotation:
        key = tuple(angles.frequencies)
        if key not in self._frequencies:
            self._frequencies[key] = torch.tensor(key, device=self.device)
        turned = layout.positions.float()[:, None, None] * self._frequencies[key]
        periods = (layout.positions // angles.growth_period).float()[:, None, None]
        query_scales = 1 + angles.query_growth * periods.log1p() if angles.query_growth else None
        return TorchRotation(turned.cos() * angles.amplitude, turned.sin() * angles.amplitude, query_scales)

    def _split_heads(self, x: Tensor, head_size: int, norm: Norm | None, rotation: TorchRotation | None) -> Tensor:
        """[rows, heads * head_size] as [rows, heads, head_size], normed and rotated."""
        x = self.normalize(torch.unflatten(x, 1, (-1, head_size)), norm)
        return x if rotation is None else rotation.apply(x)

    def _write(
        self,
        kv: tuple[Tensor, Tensor],
        data: Tensor,
        slots: Tensor,
        norms: Sequence[Norm | None],
        rotation: TorchRotation | None,
    ) -> None:
        keys = self._split_heads(kv[0], data.shape[-1], norms[0], rotation)
        values = self._split_heads(kv[1], data.shape[-1], norms[1], None)
        limit = torch.finfo(data.dtype).max  # An infinity in an fp16 cache would make every later row NaN.
        data[:, slots] = torch.stack([keys, values]).float().clamp(-limit, limit).to(data.dtype)

    def write_kv(
        self,
        keys: Tensor,
        values: Tensor,
        store: TorchKvStore,
        layer: int,
        layout: TorchLayout,
        rotation: TorchRotation | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        self._write((keys, values), store.layer(layer), layout.slots, (key_norm, None), rotation)

    def attend(
        self,
        queries: Tensor,
        store: TorchKvStore,
        layer: int,
        layout: TorchLayout,
        options: AttentionOptions,
        rotation: TorchRotation | None = None,
        new_kv: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if not layout.groups:
            return queries
        scale, window, query_norm, key_norm, bias, value_norm, sinks = cast(Any, options)  # Its handles are ours.
        data = store.layer(layer)
        if new_kv is not None:
            self._write(new_kv, data, layout.slots, (key_norm, value_norm), rotation)
        queries = self._split_heads(queries, data.shape[-1], query_norm, rotation)
        if rotation is not None and rotation.query_scales is not None:
            queries = queries * rotation.query_scales.to(queries.dtype)
        mixed = [group.attend(queries, data, scale, window, bias, sinks) for group in layout.groups]
        return torch.cat(mixed)[layout.padded_rows]

    def mixer(self, weights: MixerWeights) -> TorchConvolution:
        return MIXERS[weights.shape.kind](weights, self.device)

    def recurrent(self, mixers: Sequence[TorchConvolution]) -> TorchRecurrent:
        return TorchRecurrent([mixer.start() for mixer in mixers])

    def scan(
        self,
        gates: Tensor,
        inputs: Tensor,
        steps: Tensor,
        mixer: TorchScan,
        states: Sequence[TorchRecurrent],
        layout: TorchLayout,
        layer: int,
        strengths: Tensor | None = None,
    ) -> Tensor:
        by_head = steps if strengths is None else torch.cat([steps, strengths], 1)
        outputs = []
        for state, tree, *projected in zip(
            states, layout.trees, layout.split(inputs), layout.split(by_head), strict=True
        ):
            state.layers[layer], output = mixer.scan(state.layers[layer], tree, *projected)
            outputs.append(output)
        return mixer.finish(torch.cat(outputs), gates.float()).to(gates.dtype)

    def convolve(
        self, inputs: Tensor, mixer: TorchConvolution, states: Sequence[TorchRecurrent], layout: TorchLayout, layer: int
    ) -> Tensor:
        outputs = []
        for state, tree, own in zip(states, layout.trees, layout.split(inputs), strict=True):
            state.layers[layer], output = mixer.convolve(state.layers[layer], tree, own)
            outputs.append(output)
        return torch.cat(outputs).to(inputs.dtype)

    def replay(self, mixers: Sequence[TorchConvolution], state: TorchRecurrent, path: Sequence[int]) -> None:
        state.layers = self.snapshot(mixers, state, path).layers

    def snapshot(
        self, mixers: Sequence[TorchConvolution], state: TorchRecurrent, path: Sequence[int]
    ) -> TorchRecurrent:
        (nodes,) = upload([path], self.device)
        return TorchRecurrent([mixer.replay(layer, nodes) for mixer, layer in zip(mixers, state.layers, strict=True)])

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: int) -> Callable[..., Sequence[Tensor]]:
        return partial(function, self)

    def rank(self, row: Row, rule: LogitParams, key: int, count: int, score_temperature: float = 0.0) -> Ranking:
        return self.ranks([(row, rule, key)], count, score_temperature)[0]

    def ranks(
        self, asked: Sequence[tuple[Row, LogitParams, int]], count: int, score_temperature: float = 0.0
    ) -> list[Ranking]:
        found = [sampling.rank(row, rule, key, count, score_temperature) for row, rule, key in asked]
        return sampling.download(found) if found else []

    def _apply_rule(self, row: Row, rule: LogitParams) -> Tensor:
        return sampling.apply_rule(row, rule)

    def probabilities(self, row: Row, rule: LogitParams) -> NDArray[np.float32]:
        scores = self._apply_rule(row, rule)
        if rule.temperature == 0:
            return self.to_numpy(
                torch.zeros_like(scores).index_fill(0, sampling.best(scores, 1), 1.0) * scores.isfinite()
            )
        return self.to_numpy(sampling.soften(scores, rule.temperature))

    def logprobs(self, row: Row, token: int, count: int) -> tuple[list[int], list[float]]:
        logits = sampling.logits_of(row).float().clone()  # The order of a sum depends on the row's alignment.
        ids = torch.cat([*upload([[token]], self.device), sampling.best(logits, count)])
        possible = (logits[ids] > -torch.inf) | (ids == token)
        return sampling.download([(ids.where(possible, -1), logits.log_softmax(0)[ids])])[0]
