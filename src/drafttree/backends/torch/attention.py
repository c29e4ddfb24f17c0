"""The KV cache and tree attention, as tensors.

Sequences are padded into groups, so a pass's shapes depend on its rows but not on its trees, and change only every
`KEY_STEP` tokens. All that differs between two such passes is the contents of the layout's tensors.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from drafttree.backends.ops import PAGE_TOKENS, KvShape, Span, index_by_shape
from drafttree.backends.torch.transfer import send, upload

KEY_STEP = 128


def grown(data: Tensor, pages: int) -> Tensor:
    """Pads [..., slots, heads, head_size] to at least `pages` pages. That copies it, so it adds at least a quarter."""
    held = data.shape[-3] // PAGE_TOKENS
    added = max(pages - held, held // 4)
    return functional.pad(data, (0, 0, 0, 0, 0, added * PAGE_TOKENS)) if pages > held else data


class TorchKvStore:
    """One tensor per shape of layer: [layers, 2, slots, heads, head_size], with the keys before the values."""

    def __init__(self, shapes: Sequence[KvShape], dtype: torch.dtype, device: torch.device) -> None:
        self._data = {
            shape: torch.zeros(layers, 2, 0, *shape, dtype=dtype, device=device)
            for shape, layers in Counter(shapes).items()
        }
        self._layers = index_by_shape(shapes)
        self.page_bytes = sum(2 * PAGE_TOKENS * heads * head_size * dtype.itemsize for heads, head_size in shapes)

    @property
    def pages(self) -> int:
        return min(data.shape[-3] for data in self._data.values()) // PAGE_TOKENS

    def layer(self, layer: int) -> Tensor:
        """A view of one layer: [2, slots, heads, head_size]."""
        shape, index = self._layers[layer]
        return self._data[shape][index]

    def grow(self, pages: int) -> None:
        self._data = {shape: grown(data, pages) for shape, data in self._data.items()}

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for data in self._data.values():
            data[:, :, targets] = data[:, :, sources]


class HostSpan:
    """A span's indices and mask, as NumPy arrays. Its keys are the committed tokens and then the tentative nodes."""

    def __init__(self, span: Span) -> None:
        nodes = len(span.parents)
        keys = np.arange(span.committed + nodes)
        self.parents = span.parents
        self.query_rows = span.query_rows
        self.ancestors = np.eye(nodes, dtype=bool)  # [nodes, nodes]. A node counts among its ancestors.
        for node, parent in enumerate(span.parents):
            if parent >= 0:
                self.ancestors[node] |= self.ancestors[parent]
        self.slots = np.asarray(span.pages)[keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS
        self.positions = np.concatenate([keys[: span.committed], span.committed + self.ancestors.sum(1) - 1])
        self.visible = np.ones((span.query_rows, len(keys)), bool)
        self.query_positions = np.arange(span.query_rows)  # For query-only rows.
        self.window_ends = np.full(span.query_rows, span.committed - 1)  # The last position that each row sees.
        if nodes:
            self.visible[:, span.committed :] = self.ancestors[nodes - span.query_rows :]
            self.query_positions = self.window_ends = self.positions[len(keys) - span.query_rows :]


class Group(NamedTuple):
    """Sequences that are padded to the same numbers of rows and keys, for one call of SDPA."""

    rows: Tensor  # [sequence, row]
    query_positions: Tensor  # [sequence, row]
    window_ends: Tensor  # [sequence, row]
    slots: Tensor  # [sequence, key]
    positions: Tensor  # [sequence, key]
    visible: Tensor  # [sequence, row, key]

    def attend(
        self, queries: Tensor, store: Tensor, scale: float, window: int, bias: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        mask = self.visible[:, None]
        if window:
            mask = mask & (self.positions[:, None] > self.window_ends[..., None] - window)[:, None]
        if bias is not None:
            offsets = (self.positions[:, None] - self.query_positions[..., None])[:, None]
            reach = bias.shape[1] // 2
            biases = bias[:, offsets[:, 0].clamp(-reach, reach) + reach].transpose(0, 1)
            mask = biases.to(queries.dtype).masked_fill(~mask, -torch.inf)
        keys, values = store[:, self.slots].to(queries.dtype).transpose(2, 3)
        padded = queries[self.rows].transpose(1, 2)
        if sinks is not None:  # One more key, of zeros, whose whole score is in the mask.
            keys, values = (functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
            mask = (mask if bias is not None else mask.log()).expand(*padded.shape[:3], -1)
            mask = torch.cat([mask, sinks[..., None, None].expand(*padded.shape[:3], 1)], -1).to(queries.dtype)
        mixed = functional.scaled_dot_product_attention(padded, keys, values, mask, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


def _group(members: Sequence[tuple[int, HostSpan]], rows: int, device: torch.device) -> Group:
    """Pads each (first row, span) to `rows` by repeating its last row, and with masked copies of its last key."""
    keys = -(-max(len(host.slots) for _, host in members) // KEY_STEP) * KEY_STEP
    columns: list[list[NDArray[np.int64]]] = []
    visible = np.zeros((len(members), rows, keys), bool)
    for index, (first, host) in enumerate(members):
        row_ids = np.arange(rows).clip(max=host.query_rows - 1)
        key_ids = np.arange(keys).clip(max=len(host.slots) - 1)
        by_row = [first + row_ids, host.query_positions[row_ids], host.window_ends[row_ids]]
        columns.append([*by_row, host.slots[key_ids], host.positions[key_ids]])
        visible[index, :, : len(host.slots)] = host.visible[row_ids]
    indices = upload([np.stack(column) for column in zip(*columns, strict=True)], device)
    return Group._make([*indices, send(visible, device)])


class TorchTree(NamedTuple):
    parents: list[int]
    query_rows: int
    ancestors: Tensor  # [node, node]


class SpanRows:
    """A layout as recurrent layers need it: span by span."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        self.device = device

    @cached_property
    def hosts(self) -> list[HostSpan]:
        return [HostSpan(span) for span in self.spans]

    def split(self, x: Tensor) -> Sequence[Tensor]:
        """Each span's rows."""
        return torch.split(x, [span.query_rows for span in self.spans])

    @cached_property
    def trees(self) -> list[TorchTree]:
        return [TorchTree(host.parents, host.query_rows, send(host.ancestors, self.device)) for host in self.hosts]


class TorchLayout(SpanRows):
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        super().__init__(spans, device)
        hosts = self.hosts
        members = defaultdict(list)  # By their number of rows, rounded up to a power of two.
        first = 0
        for host in hosts:
            if host.query_rows:
                members[1 << (host.query_rows - 1).bit_length()].append((first, host))
            first += host.query_rows
        self.groups = [_group(group, rows, device) for rows, group in members.items()]
        padded_rows = np.zeros(first, np.int64)  # Where each row lies in the groups' concatenated outputs.
        padded = 0
        for rows, group in members.items():
            for first, host in group:
                padded_rows[first : first + host.query_rows] = padded + np.arange(host.query_rows)
                padded += rows
        slots = np.concatenate([host.slots[len(host.slots) - host.query_rows :] for host in hosts])
        positions = np.concatenate([host.query_positions for host in hosts])
        self.padded_rows, self.slots, self.positions = upload([padded_rows, slots, positions], device)


class TorchRotation(NamedTuple):
    cos: Tensor  # [rows, 1, frequencies]
    sin: Tensor
    query_scales: Tensor | None  # [rows, 1, 1]

    def apply(self, heads: Tensor) -> Tensor:
        """Applies RoPE to [rows, heads, head_size]."""
        cos, sin, half = self.cos, self.sin, self.cos.shape[-1]
        first, second, rest = heads.float().tensor_split([half, 2 * half], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(heads.dtype)
