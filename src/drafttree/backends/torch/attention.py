"""The KV cache and tree masks, as tensors."""

from collections.abc import Sequence

import numpy as np
import torch

from drafttree.backends.ops import PAGE_TOKENS, Span


class TorchCache:
    def __init__(self, layers: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> None:
        # [layer, keys or values, slot, head, dimension]
        self.data = torch.zeros(layers, 2, 0, heads, head_size, dtype=dtype, device=device)
        self.page_bytes = layers * 2 * PAGE_TOKENS * heads * head_size * dtype.itemsize

    def grow(self, pages: int) -> None:
        held = self.data.shape[2] // PAGE_TOKENS
        if pages > held:
            added = max(pages - held, held // 4)  # Growth copies the cache, so it takes more than it needs.
            self.data = torch.nn.functional.pad(self.data, (0, 0, 0, 0, 0, added * PAGE_TOKENS))


class TorchSpan:
    """One sequence's slots and positions, and which slots each of its rows may see."""

    def __init__(self, span: Span, device: torch.device) -> None:
        count = len(span.parents)
        ancestors = np.eye(count, dtype=bool)
        for node, parent in enumerate(span.parents):
            if parent >= 0:
                ancestors[node] |= ancestors[parent]
        logical = np.arange(span.committed + count)
        positions = np.concatenate([logical[: span.committed], span.committed + ancestors.sum(1) - 1])
        visible = np.concatenate([np.ones((span.fresh, span.committed), bool), ancestors[count - span.fresh :]], 1)
        slots = np.asarray(span.pages)[logical // PAGE_TOKENS] * PAGE_TOKENS + logical % PAGE_TOKENS

        self.slots = torch.as_tensor(slots, device=device)
        self.positions = torch.as_tensor(positions, device=device)
        self.fresh = slice(len(logical) - span.fresh, None)
        self._masks = {0: torch.as_tensor(visible, device=device)}

    def mask(self, window: int) -> torch.Tensor:
        if window not in self._masks:
            self._masks[window] = self._masks[0] & (self.positions[self.fresh, None] - self.positions < window)
        return self._masks[window]


class TorchLayout:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = [TorchSpan(span, device) for span in spans]
        self.row_counts = [span.fresh for span in spans]
        self.slots = torch.cat([span.slots[span.fresh] for span in self.spans])
        self.positions = torch.cat([span.positions[span.fresh] for span in self.spans])


def rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """[rows, heads, size] by [rows, size / 2]."""
    first, second = heads.float().chunk(2, -1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
