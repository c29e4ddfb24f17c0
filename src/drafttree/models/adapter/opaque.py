"""A transformers model whose cache we cannot look into. It can only go forwards, so it verifies nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drafttree.models.adapter.wrapped import Adapter, Wrapped
from drafttree.models.base import Feed, NoPages


@dataclass(eq=False)
class OpaqueState:
    length: int = 0
    parents: list[int] = field(default_factory=list)
    cache: Any = None


class OpaqueAdapter(Adapter):
    def __init__(self, wrapped: Wrapped, in_chunks: bool) -> None:
        """`in_chunks` says whether the model can add several tokens at once to a cache that is not empty."""
        super().__init__(wrapped)
        self.verifies = "nothing"
        self.token_bytes = 1  # Its cache lies outside the limit, but the engine divides by this.
        self.cache = NoPages()
        self._in_chunks = in_chunks

    def open(self, text: Sequence[int] = (), prompt: Sequence[int] = ()) -> OpaqueState:
        return OpaqueState()

    def _read(self, feed: Feed) -> Iterator[Tensor]:
        state: Any = feed.state
        state.parents += feed.parents
        count = len(feed.tokens)
        size = count if self._in_chunks or state.cache is None else 1
        for start in range(0, count, size):
            kept = range(max(start, count - feed.kept_rows) - start, size)
            logits, state.cache = self._wrapped.run(feed.tokens[start : start + size], kept, state.cache)
            yield logits

    def _kept_logits(self, feeds: Sequence[Feed]) -> Tensor:
        return torch.cat([logits for feed in feeds for logits in self._read(feed)])

    def commit(self, state: Any, path: Sequence[int]) -> None:
        assert len(path) == len(state.parents), "nothing can be taken back"
        state.length += len(path)
        state.parents = []

    def free(self, state: Any) -> None:
        state.cache = None
