"""Keeps a transformers model's keys and values in our pages, and lends it those of each pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from drafttree.backends.ops import PAGE_TOKENS
from drafttree.backends.torch.attention import Shape, grown
from drafttree.backends.torch.transfer import send, upload
from drafttree.cache.paged import Paged, PagedCache
from drafttree.models.adapter.wrapped import Adapter, Wrapped
from drafttree.models.base import Feed, Verifies

Indices = NDArray[np.int64]

BY_INDEX = ("attention_layers", "attn_temperature_tuning")  # GPT-Neo's and Llama 4's. No small tree would show it.


def _tensors(cache: Any) -> list[Tensor]:
    """Each layer's keys and values, as [token, head, dimension]."""
    return [tensor[0].transpose(0, 1) for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Store:
    """Its layers may differ in shape."""

    def __init__(self, samples: Sequence[Tensor]) -> None:
        self.data = [sample[:0].clone() for sample in samples]
        self.page_bytes = PAGE_TOKENS * sum(sample[0].nbytes for sample in samples)

    def grow(self, pages: int) -> None:
        self.data = [grown(tensor, pages) for tensor in self.data]

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self.data:
            tensor[targets] = tensor[sources]


class PagedAdapter(Adapter, Paged):
    """With "trees", one pass with a mask and positions serves all feeds. With "chains", each branch takes a pass."""

    def __init__(self, wrapped: Wrapped, verifies: Verifies) -> None:
        super().__init__(wrapped)
        self.verifies = verifies
        for key in BY_INDEX if verifies == "trees" else ():
            if getattr(wrapped.config, key, None):
                raise ValueError(f"its {key} goes by the order of the keys, not by their positions")
        samples = _tensors(wrapped.run([0, 0], [1], transformers.DynamicCache())[1])
        if not samples or any(len(sample) != 2 for sample in samples):
            raise ValueError("it caches more than keys and values")
        self._store = Store(samples)
        self.cache, self.token_bytes = PagedCache(self.ops, self._store), self._store.page_bytes // PAGE_TOKENS

    def _run(self, tokens: Sequence[int], kept: Sequence[int], old: Indices, new: Indices, **inputs: Any) -> Tensor:
        """The model sees the slots `old` as its past, and what it adds goes to the slots `new`."""
        (past, fresh), data = upload([old, new], self.ops.device), self._store.data
        cache: Any = transformers.DynamicCache()
        for layer in range(len(data) // 2 if len(old) else 0):
            cache.update(*(tensor[past].transpose(0, 1)[None] for tensor in data[2 * layer : 2 * layer + 2]), layer)
        logits, _ = self._wrapped.run(tokens, kept, cache, **inputs)
        for tensor, own in zip(data, _tensors(cache), strict=True):
            tensor[fresh] = own[len(old) :]
        return logits

    def _masks(self, visible: NDArray[np.bool_], keys: Indices, queries: Indices) -> Any:
        """One mask or, if the layers are of several kinds, one for each. `keys` and `queries` are positions."""
        config, dtype = self._wrapped.config, self._wrapped.dtype
        window, chunk = getattr(config, "sliding_window", 0), getattr(config, "attention_chunk_size", 0)
        kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
        masks = {}
        for kind in kinds:
            own = visible
            if kind == "sliding_attention":
                own = visible & (queries[:, None] - keys < window)
            elif kind == "chunked_attention":
                own = visible & (queries[:, None] // chunk == keys // chunk)
            elif kind != "full_attention":
                raise ValueError(f"it has layers of the kind {kind}")
            hidden = send(~own, self.ops.device)
            masks[kind] = (hidden.to(dtype) * torch.finfo(dtype).min)[None, None]
        return masks if len(kinds) > 1 else masks[kinds.pop()]

    def _run_together(self, feeds: Sequence[Feed], shapes: Sequence[Shape]) -> Tensor:
        """The pasts of all feeds come first among the keys, and then all their rows."""
        rows, olds = sum(shape.fresh for shape in shapes), [len(shape.slots) - shape.fresh for shape in shapes]
        visible = np.zeros((rows, sum(olds) + rows), bool)
        slots, positions = np.zeros((2, sum(olds) + rows), np.int64)
        row = column = 0
        kept: list[int] = []
        for feed, shape, old in zip(feeds, shapes, olds, strict=True):
            columns = np.r_[column : column + old, sum(olds) + row : sum(olds) + row + shape.fresh]
            visible[row : row + shape.fresh, columns] = shape.visible
            slots[columns], positions[columns] = shape.slots, shape.positions
            row, column = row + shape.fresh, column + old
            kept += range(row - feed.kept_rows, row)
        tokens, own = [token for feed in feeds for token in feed.tokens], positions[column:]
        inputs = {
            "attention_mask": self._masks(visible, positions, own),
            "position_ids": upload([own[None]], self.ops.device)[0],
        }
        return self._run(tokens, kept, slots[:column], slots[column:], **inputs)

    def _run_branches(self, feed: Feed, shape: Shape) -> Iterator[Tensor]:
        first, old = len(shape.parents) - shape.fresh, len(shape.slots) - shape.fresh
        starts = [row for row in range(shape.fresh) if not row or shape.parents[first + row] != first + row - 1]
        for start, end in zip(starts, [*starts[1:], shape.fresh], strict=True):
            kept = range(max(start, shape.fresh - feed.kept_rows) - start, end - start)
            past = shape.slots[shape.visible[start]][:-1]
            yield self._run(feed.tokens[start:end], kept, past, shape.slots[old + start : old + end])

    def hidden(self, feeds: Sequence[Feed]) -> Tensor:
        states: list[Any] = [feed.state for feed in feeds]
        shapes = [Shape(self.cache.extend(s, feed.tokens, feed.parents)) for s, feed in zip(states, feeds, strict=True)]
        if self.verifies == "trees":
            return self._run_together(feeds, shapes)
        return torch.cat([part for pair in zip(feeds, shapes, strict=True) for part in self._run_branches(*pair)])
