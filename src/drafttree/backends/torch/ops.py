"""`Ops` on torch. Exact up to rounding: a row's last bits may depend on the rows beside it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from drafttree.backends.machine import free_memory_bytes
from drafttree.backends.native import decode
from drafttree.backends.ops import Ids, Row, Rule, Span
from drafttree.backends.torch import sampling
from drafttree.backends.torch.attention import TorchCache, TorchLayout, rotate
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.tensors import StoredTensor

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

Linear = tuple[Tensor, Tensor | None]  # Matrix and bias
Norm = tuple[Tensor, float] | None  # Weight and epsilon


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def _normed(x: Tensor, norm: Norm) -> Tensor:
    return x if norm is None else functional.rms_norm(x.float(), x.shape[-1:], *norm).to(x.dtype)


class TorchOps:
    """Computes in fp32 on the CPU, and in the checkpoint's own type on a GPU. Quantized weights become floats."""

    formats: tuple[str, ...] = ()

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        try:
            self.device = torch.device(best_device() if device == "auto" else device)
            torch.zeros(1, device=self.device).item()
        except Exception as error:  # Its type depends on the device and on how torch was built.
            raise DrafttreeError(
                f"torch cannot use the device {device!r} ({first_line(error)}); use 'auto', 'cpu', 'cuda' or 'mps'."
            ) from error
        if threads:
            torch.set_num_threads(threads)
        self.name = f"torch ({self.device})"

    def _dtype(self, stored: str) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else DTYPES.get(stored, torch.float16)

    def _load(self, tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
        if len(tensor.shape) == 1:
            values = torch.from_numpy(tensor.floats())
        elif tensor.dtype in DTYPES:
            values = torch.from_numpy(np.array(tensor.raw())).view(DTYPES[tensor.dtype]).reshape(tensor.shape)
        else:
            values = torch.tensor(decode(tensor))
        return values.to(self.device, dtype)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else free_memory_bytes()

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        return tensor.count * self._dtype(tensor.dtype).itemsize

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Linear:
        dtype = self._dtype(tensor.dtype)
        return self._load(tensor, dtype), self._load(bias, dtype) if bias else None

    def rms_norm(self, weight: StoredTensor, epsilon: float) -> Norm:
        return self._load(weight, torch.float32), epsilon

    def from_numpy(self, values: NDArray[np.float32]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.float().cpu().numpy()

    def embed(self, weight: Linear, tokens: Sequence[int]) -> Tensor:
        return self.take(weight[0], tokens)

    def subset(self, weight: Linear, ids: Ids) -> Linear:
        return self.take(weight[0], ids.tolist()), None

    def spread(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Tensor]]) -> Tensor:
        out = torch.full((rows, vocabulary), -torch.inf, device=self.device)
        for first_row, ids, logits in pieces:
            out[first_row : first_row + len(logits), torch.tensor(ids, device=self.device).long()] = logits.float()
        return out

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x[torch.tensor(rows, dtype=torch.long, device=self.device)]

    def linear(self, x: Tensor, weight: Linear, norm: Norm = None, residual: Tensor | None = None) -> Tensor:
        out = functional.linear(_normed(x, norm).to(weight[0].dtype), *weight)
        return out if residual is None else residual + out

    def linears(self, x: Tensor, weights: Sequence[Linear], norm: Norm = None) -> list[Tensor]:
        x = _normed(x, norm)
        return [self.linear(x, weight) for weight in weights]

    def gated(self, x: Tensor, gate: Linear, up: Linear, norm: Norm = None) -> Tensor:
        gates, values = self.linears(x, (gate, up), norm)
        return functional.silu(gates) * values

    def cache(self, layers: int, heads: int, head_size: int, half: bool) -> TorchCache:
        return TorchCache(layers, heads, head_size, self._dtype("f16" if half else "f32"), self.device)

    def grow(self, cache: TorchCache, pages: int) -> None:
        cache.grow(pages)

    def copy_slots(self, cache: TorchCache, sources: Sequence[int], targets: Sequence[int]) -> None:
        cache.data[:, :, list(targets)] = cache.data[:, :, list(sources)]

    def layout(self, spans: Sequence[Span]) -> TorchLayout:
        return TorchLayout(spans, self.device)

    def rotation(self, layout: TorchLayout, frequencies: Sequence[float]) -> Tensor:
        return layout.positions.float()[:, None] * torch.tensor(frequencies, device=self.device)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotation: Tensor,
        cache: TorchCache,
        layout: TorchLayout,
        layer: int,
        scale: float,
        window: int = 0,
        query_norm: Norm = None,
        key_norm: Norm = None,
    ) -> Tensor:
        store = cache.data[layer]
        queries, keys, values = (x.reshape(len(x), -1, store.shape[-1]) for x in (queries, keys, values))
        queries, keys = rotate(_normed(queries, query_norm), rotation), rotate(_normed(keys, key_norm), rotation)
        limit = torch.finfo(store.dtype).max
        store[:, layout.slots] = torch.stack([keys, values]).float().clamp(-limit, limit).to(store.dtype)
        outputs = []
        for span, own in zip(layout.spans, torch.split(queries, layout.row_counts), strict=True):
            keys, values = store[:, span.slots].to(own.dtype).transpose(1, 2)[:, None]
            mixed = functional.scaled_dot_product_attention(
                own.transpose(0, 1)[None], keys, values, span.mask(window), scale=scale, enable_gqa=True
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def rank(self, row: Row, rule: Rule, key: int, count: int, softness: float = 0.0) -> tuple[list[int], list[float]]:
        scores = sampling.apply_rule(row, rule)
        if rule.temperature > 0:
            scores += rule.temperature * sampling.gumbel(key, len(scores), self.device)
        ids = sampling.best(scores, count)
        return ids.tolist(), (sampling.soften(scores, softness) if softness else scores)[ids].tolist()

    def probabilities(self, row: Row, rule: Rule) -> NDArray[np.float32]:
        scores = sampling.apply_rule(row, rule)
        if rule.temperature == 0:
            return self.to_numpy(torch.zeros_like(scores).index_fill(0, sampling.best(scores, 1), 1.0))
        return self.to_numpy(sampling.soften(scores, rule.temperature))

    def logprobs(self, row: Row, token: int, count: int) -> tuple[list[int], list[float]]:
        logits = row.logits[row.number].float()
        ids = [token, *sampling.best(logits, count).tolist()]
        return ids, logits.log_softmax(0)[ids].tolist()
