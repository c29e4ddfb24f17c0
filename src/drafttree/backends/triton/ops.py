"""`Ops` on our Triton kernels. Recurrent layers and the routing of experts keep the ops of the torch back end."""

# Its handles differ from those of the class that it extends. A test compares the parameters with those of `Ops`.
# mypy: disable-error-code="override"

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from drafttree.backends.ops import (
    Activation,
    AttentionOptions,
    Ids,
    Limits,
    LogitParams,
    Ranking,
    RopeAngles,
    Row,
    Span,
)
from drafttree.backends.torch.attention import TorchKvStore
from drafttree.backends.torch.ops import Norm, TorchOps
from drafttree.backends.torch.transfer import send, upload
from drafttree.backends.triton import attention, rows, sampling
from drafttree.backends.triton.chip import chip_of, suits_kernels
from drafttree.backends.triton.graphs import Hazards, Replayed
from drafttree.backends.triton.heads import Heads, Rope, prepare_heads
from drafttree.backends.triton.layout import BUCKETS, TritonLayout
from drafttree.backends.triton.matmul import TILE_ROWS, Linear, matmul, quantize
from drafttree.backends.triton.pending import TritonPending
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.tensors import StoredTensor

HOST_OPS = ("mix_experts", "scan", "convolve")
MOST_FUSED = 4  # Weights in one launch. Each adds its own copy of the kernel's code.


def _counted(name: str) -> Callable[..., Any]:
    @wraps(getattr(TorchOps, name))
    def op(self: "TritonOps", *arguments: Any, **options: Any) -> Any:
        self._hazards.host_ops += 1
        return getattr(TorchOps, name)(self, *arguments, **options)

    return op


class TritonOps(TorchOps):
    """The residual stream and the logits are fp32. What goes into a matmul has the type of its weights."""

    backend = "triton"
    pending: TritonPending
    formats = ("int8",)
    limits = Limits(prefill_rows=1024, tree_nodes=TILE_ROWS - 1, tree_depth=TILE_ROWS - 1, buckets=BUCKETS)

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        super().__init__(device, threads)
        if not suits_kernels(self.device):
            raise DrafttreeError(
                f"The triton back end needs an NVIDIA GPU from Ampere on, and the device is {str(self.device)!r}; "
                "use backend='torch' or 'native'."
            )
        self.name = f"triton ({torch.cuda.get_device_name(self.device) if self.remote else 'interpreted'})"
        self.remote = True
        self.chip = chip_of(self.device)
        self.pending = TritonPending(self.chip, self.device)
        self._hazards = Hazards()
        self._ropes: dict[tuple[Any, ...], Rope] = {}
        self._check()

    def _check(self) -> None:
        """Launches a kernel. That takes a C compiler and Python's headers, which a machine may lack."""
        ones = np.ones((1, 16), np.float32)
        try:
            self.to_numpy(self.normalize(self.from_numpy(ones), self.norm(ones[0], 0.0)))
        except Exception as error:
            raise DrafttreeError(
                f"Triton cannot run a kernel on {self.device} ({first_line(error)}); "
                "install a C compiler and Python's headers, or use backend='torch'."
            ) from error

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        return tensor.count + 4 * tensor.shape[0] if format else super().weight_bytes(tensor, format)

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Linear:
        matrix, biases = super().weight(tensor, format, bias)
        weight = Linear(matrix.contiguous(), biases, None, matrix.dtype)
        return quantize(weight) if format else weight

    def subset(self, weight: Linear, ids: Ids) -> Linear:
        (chosen,) = upload([ids], self.device)
        bias, scales = (None if part is None else part[chosen] for part in (weight.bias, weight.scales))
        return Linear(weight.matrix[chosen], bias, scales, weight.dtype)

    def normalize(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else rows.normalize(self.chip, x, norm, torch.float32)

    def add_normed(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        return rows.normalize(self.chip, update, norm, torch.float32, x, scale)

    def embed(self, weight: Linear, tokens: Sequence[int]) -> Tensor:
        pending = self.pending.on_device() if min(tokens, default=0) < 0 else None
        return rows.embed(self.chip, weight, send(np.array(tokens, np.int32), self.device), pending)

    def add_positions(self, x: Tensor, scale: float, table: Linear | None, layout: TritonLayout, offset: int) -> Tensor:
        if table is None:
            return x * scale
        return x * scale + rows.embed(self.chip, table, (layout.positions + offset).clamp(max=len(table.matrix) - 1))

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x.index_select(0, rows) if isinstance(rows, Tensor) else super().take(x, rows)  # A graph has a tensor.

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return super().columns(x, first, count).clone(memory_format=torch.contiguous_format)

    def _input(self, x: Tensor, norm: Norm | None, weight: Linear) -> Tensor:
        return x.to(weight.dtype) if norm is None else rows.normalize(self.chip, x, norm, weight.dtype)

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> Tensor:
        x = self._input(x, norm, weight)
        return matmul(self.chip, x, [weight], torch.float32, activation, scale, residual)[0]

    def linears(
        self,
        x: Tensor,
        weights: Sequence[Linear],
        norm: Norm | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> list[Tensor]:
        first = weights[0]
        if len(weights) > MOST_FUSED or len({weight.kind for weight in weights}) > 1:
            return [self.linear(x, weight, norm, None, activation, scale) for weight in weights]
        return matmul(self.chip, self._input(x, norm, first), weights, first.dtype, activation, scale)

    def gated(
        self, x: Tensor, gate: Linear, up: Linear, norm: Norm | None = None, activation: Activation = "silu"
    ) -> Tensor:
        if gate.kind != up.kind:
            gates, values = self.linear(x, gate, norm, None, activation), self.linear(x, up, norm)
            return gates * (values.clamp(-7, 7) + 1 if activation == "clamped_swiglu" else values)
        return matmul(self.chip, self._input(x, norm, gate), [gate], gate.dtype, activation, up=up)[0]

    mix_experts, scan, convolve = map(_counted, HOST_OPS)

    def grow(self, store: TorchKvStore, pages: int) -> None:
        if pages > store.pages:
            self._hazards.moves += 1
            store.grow(pages)

    def layout(self, spans: Sequence[Span]) -> TritonLayout:
        return TritonLayout(spans, self.device)

    def rotation(self, layout: TritonLayout, angles: RopeAngles) -> Rope:
        key = tuple(angles.frequencies), *angles[1:]
        if key not in self._ropes:
            frequencies = torch.tensor(key[0], dtype=torch.float32, device=self.device)
            self._ropes[key] = Rope(frequencies, float(angles.amplitude), float(angles.query_growth), angles[3])
        return self._ropes[key]

    def write_kv(
        self,
        keys: Tensor,
        values: Tensor,
        store: TorchKvStore,
        layer: int,
        layout: TritonLayout,
        rotation: Rope | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        cached = store.layer(layer)
        kv = Heads(keys, cached[0], key_norm), Heads(values, cached[1], None)
        prepare_heads(self.chip, layout, cached.shape[-1], rotation, None, kv)

    def attend(
        self,
        queries: Tensor,
        store: TorchKvStore,
        layer: int,
        layout: TritonLayout,
        options: AttentionOptions,
        rotation: Rope | None = None,
        new_kv: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        scale, window, query_norm, key_norm, bias, value_norm, sinks = cast(Any, options)  # Its handles are ours.
        cached = store.layer(layer)
        prepared = Heads(queries, cached.new_empty(queries.shape), query_norm)
        kv = new_kv and (Heads(new_kv[0], cached[0], key_norm), Heads(new_kv[1], cached[1], value_norm))
        prepare_heads(self.chip, layout, cached.shape[-1], rotation, prepared, kv)
        return attention.attend(self.chip, prepared.target, cached, layout, queries.dtype, scale, window, bias, sinks)

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: int) -> Callable[..., Sequence[Tensor]]:
        return Replayed(partial(function, self), self._hazards, self.device)

    def ranks(
        self, asked: Sequence[tuple[Row, LogitParams, int]], count: int, score_temperature: float = 0.0
    ) -> list[Ranking]:
        if not asked:
            return []
        count = min(count, asked[0][1].vocabulary)
        return sampling.download(sampling.rank(self.chip, asked, count, score_temperature))

    def _apply_rule(self, row: Row, rule: LogitParams) -> Tensor:
        return sampling.apply_rules(self.chip, [(row, rule, 0)])[0]
