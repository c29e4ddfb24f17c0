"""Keeps a transformers model's keys and values in our pages, and lends it those of each pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from drafttree.backends.ops import PAGE_TOKENS
from drafttree.backends.torch.attention import HostSpan, grown
from drafttree.backends.torch.transfer import send, upload
from drafttree.cache.paged import Paged, PagedCache
from drafttree.models.adapter.wrapped import Adapter, Wrapped
from drafttree.models.base import Feed, Verifies

Indices = NDArray[np.int64]

# Settings of GPT-Neo and Llama 4 that go by a key's index, not its position. They break trees, but only in texts too
# long for the check at load to notice.
BY_INDEX = ("attention_layers", "attn_temperature_tuning")


def _tensors(cache: Any) -> list[Tensor]:
    """Each layer's keys and values, as [token, head, dimension]."""
    return [tensor[0].transpose(0, 1) for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Store:
    """A KV store with the shapes and types of transformers' cache: a tensor for each layer's keys, and its values."""

    def __init__(self, samples: Sequence[Tensor]) -> None:
        self.data = [sample[:0].clone() for sample in samples]
        self.page_bytes = PAGE_TOKENS * sum(sample[0].nbytes for sample in samples)

    @property
    def pages(self) -> int:
        return len(self.data[0]) // PAGE_TOKENS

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
        self._device = wrapped.ops.device
        for key in BY_INDEX if verifies == "trees" else ():
            if getattr(wrapped.config, key, None):
                raise ValueError(f"its {key} goes by the order of the keys, not by their positions")
        samples = _tensors(wrapped.run([0, 0], [1], transformers.DynamicCache())[1])
        if not samples or any(len(sample) != 2 for sample in samples):
            raise ValueError("it caches more than keys and values")
        self._store = Store(samples)
        self.cache = PagedCache(self.ops, self._store)
        self.token_bytes = self._store.page_bytes // PAGE_TOKENS

    def _run(self, tokens: Sequence[int], kept: Sequence[int], old: Indices, new: Indices, **inputs: Any) -> Tensor:
        """The model sees the slots `old` as its past, and what it adds goes to the slots `new`."""
        past, added = upload([old, new], self._device)
        data = self._store.data
        cache: Any = transformers.DynamicCache()
        for layer in range(len(data) // 2 if len(old) else 0):
            cache.update(*(tensor[past].transpose(0, 1)[None] for tensor in data[2 * layer : 2 * layer + 2]), layer)
        logits, _ = self._wrapped.run(tokens, kept, cache, **inputs)
        for tensor, computed in zip(data, _tensors(cache), strict=True):
            tensor[added] = computed[len(old) :]
        return logits

    def _masks(self, visible: NDArray[np.bool_], keys: Indices, queries: Indices) -> Any:
        """One mask or, if the layers are of several kinds, one for each. `keys` and `queries` are positions."""
        config = self._wrapped.config
        dtype = self._wrapped.dtype
        window = getattr(config, "sliding_window", 0)
        chunk = getattr(config, "attention_chunk_size", 0)
        kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
        masks = {}
        for kind in kinds:
            allowed = visible
            if kind == "sliding_attention":
                allowed = visible & (queries[:, None] - keys < window)
            elif kind == "chunked_attention":
                allowed = visible & (queries[:, None] // chunk == keys // chunk)
            elif kind != "full_attention":
                raise ValueError(f"it has layers of the kind {kind}")
            masked = send(~allowed, self._device)
            masks[kind] = (masked.to(dtype) * torch.finfo(dtype).min)[None, None]
        return masks if len(kinds) > 1 else masks[kinds.pop()]

    def _run_together(self, feeds: Sequence[Feed], spans: Sequence[HostSpan]) -> Tensor:
        """Runs all feeds as one sequence under a mask. Its keys are the pasts of all feeds, and then all their rows."""
        rows = sum(span.query_rows for span in spans)
        olds = [len(span.slots) - span.query_rows for span in spans]
        visible = np.zeros((rows, sum(olds) + rows), bool)
        slots, positions = np.zeros((2, sum(olds) + rows), np.int64)
        row = column = 0
        kept: list[int] = []
        for feed, span, old in zip(feeds, spans, olds, strict=True):
            columns = np.r_[column : column + old, sum(olds) + row : sum(olds) + row + span.query_rows]
            visible[row : row + span.query_rows, columns] = span.visible
            slots[columns], positions[columns] = span.slots, span.positions
            row += span.query_rows
            column += old
            kept += range(row - feed.kept_rows, row)
        tokens = [token for feed in feeds for token in feed.tokens]
        query_positions = positions[column:]
        inputs = {
            "attention_mask": self._masks(visible, positions, query_positions),
            "position_ids": upload([query_positions[None]], self._device)[0],
        }
        return self._run(tokens, kept, slots[:column], slots[column:], **inputs)

    def _run_branches(self, feed: Feed, span: HostSpan) -> Iterator[Tensor]:
        """Cuts the rows into chains, and runs each with its ancestors as its past."""
        first = len(span.parents) - span.query_rows
        old = len(span.slots) - span.query_rows
        starts = [row for row in range(span.query_rows) if not row or span.parents[first + row] != first + row - 1]
        for start, end in zip(starts, [*starts[1:], span.query_rows], strict=True):
            kept = range(max(start, span.query_rows - feed.kept_rows) - start, end - start)
            past = span.slots[span.visible[start]][:-1]
            yield self._run(feed.tokens[start:end], kept, past, span.slots[old + start : old + end])

    def _kept_logits(self, feeds: Sequence[Feed]) -> Tensor:
        states: list[Any] = [feed.state for feed in feeds]
        spans = [
            HostSpan(self.cache.extend(s, feed.tokens, feed.parents)) for s, feed in zip(states, feeds, strict=True)
        ]
        if self.verifies == "trees":
            return self._run_together(feeds, spans)
        return torch.cat([part for pair in zip(feeds, spans, strict=True) for part in self._run_branches(*pair)])
