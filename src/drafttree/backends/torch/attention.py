"""The KV cache and tree attention, as tensors.

Sequences are padded into groups, so a pass's shapes depend on its rows but not on its trees, and change only every
`KEY_STEP` tokens. All that differs between two such passes is the contents of the layout's tensors.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from drafttree.backends.ops import PAGE_TOKENS, Span
from drafttree.backends.torch.transfer import send, upload

KEY_STEP = 128


def grown(data: Tensor, pages: int) -> Tensor:
    """`data` ends in [slot, head, dimension]. Growth copies it, so it takes more than it needs."""
    held = data.shape[-3] // PAGE_TOKENS
    added = max(pages - held, held // 4)
    return functional.pad(data, (0, 0, 0, 0, 0, added * PAGE_TOKENS)) if pages > held else data


class TorchCache:
    def __init__(self, layers: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> None:
        # [layer, keys or values, slot, head, dimension]
        self.data = torch.zeros(layers, 2, 0, heads, head_size, dtype=dtype, device=device)
        self.page_bytes = layers * 2 * PAGE_TOKENS * heads * head_size * dtype.itemsize

    def grow(self, pages: int) -> None:
        self.data = grown(self.data, pages)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.data[:, :, targets] = self.data[:, :, sources]


class HostSpan:
    """One span, worked out on the host."""

    def __init__(self, span: Span) -> None:
        count, logical = len(span.parents), np.arange(span.committed + len(span.parents))
        self.parents, self.query_rows = span.parents, span.query_rows
        self.ancestors = np.eye(count, dtype=bool)
        for node, parent in enumerate(span.parents):
            if parent >= 0:
                self.ancestors[node] |= self.ancestors[parent]
        self.slots = np.asarray(span.pages)[logical // PAGE_TOKENS] * PAGE_TOKENS + logical % PAGE_TOKENS
        self.positions = np.concatenate([logical[: span.committed], span.committed + self.ancestors.sum(1) - 1])
        self.visible = np.ones((span.query_rows, len(logical)), bool)
        self.query_positions = np.arange(span.query_rows)  # The positions of its rows.
        if count:
            self.visible[:, span.committed :] = self.ancestors[count - span.query_rows :]
            self.query_positions = self.positions[len(logical) - span.query_rows :]


class Group(NamedTuple):
    rows: Tensor  # [sequence, row]
    query_positions: Tensor
    slots: Tensor  # [sequence, key]
    positions: Tensor
    visible: Tensor  # [sequence, row, key]

    def attend(self, queries: Tensor, store: Tensor, scale: float, window: int, bias: Tensor | None) -> Tensor:
        mask = self.visible[:, None]
        if window or bias is not None:
            offsets = (self.positions[:, None] - self.query_positions[..., None])[:, None]
            mask = mask & (offsets > -window) if window else mask
        if bias is not None:
            reach = bias.shape[1] // 2
            biases = bias[:, offsets[:, 0].clamp(-reach, reach) + reach].transpose(0, 1)
            mask = biases.to(queries.dtype).masked_fill(~mask, -torch.inf)
        keys, values = store[:, self.slots].to(queries.dtype).transpose(2, 3)
        padded = queries[self.rows].transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(padded, keys, values, mask, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


def _group(members: Sequence[tuple[int, HostSpan]], rows: int, device: torch.device) -> Group:
    """Padding repeats a sequence's last row, and hides copies of its last key."""
    keys = -(-max(len(host.slots) for _, host in members) // KEY_STEP) * KEY_STEP
    columns: list[list[NDArray[np.int64]]] = []
    visible = np.zeros((len(members), rows, keys), bool)
    for index, (first, host) in enumerate(members):
        row_ids, key_ids = np.arange(rows).clip(max=host.query_rows - 1), np.arange(keys).clip(max=len(host.slots) - 1)
        columns.append([first + row_ids, host.query_positions[row_ids], host.slots[key_ids], host.positions[key_ids]])
        visible[index, :, : len(host.slots)] = host.visible[row_ids]
    indices = upload([np.stack(column) for column in zip(*columns, strict=True)], device)
    return Group._make([*indices, send(visible, device)])


class TorchTree(NamedTuple):
    parents: list[int]
    query_rows: int
    ancestors: Tensor  # [node, node]


class TorchLayout:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans, self._device = spans, device
        self._hosts = hosts = [HostSpan(span) for span in spans]
        members, first = defaultdict(list), 0
        for host in hosts:
            members[1 << (host.query_rows - 1).bit_length()].append((first, host))
            first += host.query_rows
        self.groups = [_group(group, rows, device) for rows, group in members.items()]
        padded_rows, padded = np.zeros(first, np.int64), 0  # Of each row, among the groups' rows.
        for rows, group in members.items():
            for first, host in group:
                padded_rows[first : first + host.query_rows] = padded + np.arange(host.query_rows)
                padded += rows
        slots = np.concatenate([host.slots[len(host.slots) - host.query_rows :] for host in hosts])
        positions = np.concatenate([host.query_positions for host in hosts])
        self.padded_rows, self.slots, self.positions = upload([padded_rows, slots, positions], device)

    @cached_property
    def trees(self) -> list[TorchTree]:
        return [TorchTree(host.parents, host.query_rows, send(host.ancestors, self._device)) for host in self._hosts]


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """[rows, heads, size] by [rows, size / 2]."""
    first, second = heads.float().chunk(2, -1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
