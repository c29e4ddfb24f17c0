"""Decoders with Mamba-2 layers. A state cannot be cut back, so a prefix is reused only where one was saved."""

import dataclasses
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from drafttree.backends.ops import Cache, Mixer, Ops, Recurrent, Span
from drafttree.cache.paged import PagedCache, PagedState
from drafttree.models.blocks import Mamba, Pass
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.loader import Loader

MOST_SAVED, SAVED_FRACTION = 32, 0.25  # States kept for later texts: at most this many, and this fraction of the cache.
WORTH_SAVING = 16  # Tokens that a state at a divergence must spare.


@dataclass(eq=False)
class HybridState(PagedState):
    recurrent: Recurrent = None
    saves: Collection[int] = ()  # The lengths at which to save it.


class HybridCache(PagedCache):
    """Saves a state just before a prompt's end, at the end of the text, and where a prompt parts from an earlier one.

    A model without attention has pages all the same, nearly empty ones, which find that place.
    """

    def __init__(self, ops: Ops, store: Cache, mixers: Sequence[Mixer]) -> None:
        self._mixers = mixers
        self.state_bytes: int = ops.recurrent(mixers).bytes
        super().__init__(ops, store)

    def limit(self, pages: float, idle_pages: int) -> None:
        super().limit(pages, idle_pages)
        self._most_saved = max(2, min(MOST_SAVED, SAVED_FRACTION * pages * self.store.page_bytes / self.state_bytes))

    def forget(self) -> None:
        super().forget()
        self._saved: OrderedDict[tuple[int, ...], Recurrent] = OrderedDict()

    def cached(self, text: Sequence[int]) -> int:
        return len(self._longest_saved(tuple(text[: super().cached(text)])))

    def _longest_saved(self, text: tuple[int, ...]) -> tuple[int, ...]:
        return max((saved for saved in self._saved if text[: len(saved)] == saved), key=len, default=())

    def open(self, text: Sequence[int] = ()) -> HybridState:
        divergence = super().cached(text)
        start = self._longest_saved(tuple(text[:divergence]))
        paged = super().open(start)
        if start:
            self._saved.move_to_end(start)
        return HybridState(
            **{field.name: getattr(paged, field.name) for field in dataclasses.fields(paged)},
            recurrent=self._saved[start].copy() if start else self._ops.recurrent(self._mixers),
            saves={len(text), divergence * (divergence >= len(start) + WORTH_SAVING)},
        )

    def _save(self, state: PagedState, length: int, recurrent: Recurrent) -> None:
        if length and state.root is self._root:
            self._saved[tuple(state.tokens[:length])] = recurrent
            while len(self._saved) > self._most_saved:
                self._saved.popitem(last=False)

    def commit(self, state: Any, path: Sequence[int]) -> None:
        start = state.length
        super().commit(state, path)
        for length in state.saves:
            if state.root and start < length <= state.length:
                saved = state.recurrent.copy()
                self._ops.replay(self._mixers, saved, path[: length - start])
                self._save(state, length, saved)
        self._ops.replay(self._mixers, state.recurrent, path)

    def free(self, state: Any) -> None:
        if state.root and state.length:
            self._ops.replay(self._mixers, state.recurrent, [])
            self._save(state, state.length, state.recurrent)
        state.recurrent = None
        super().free(state)


class HybridDecoder(Decoder):
    def __init__(self, loader: Loader, parts: Parts) -> None:
        super().__init__(loader, parts)
        mixers = [block.mixer for block in self.blocks if isinstance(block, Mamba)]
        self.cache = cache = HybridCache(self.ops, self.cache.store, mixers)
        self.state_bytes = cache.state_bytes

    def _begin(self, spans: Sequence[Span], states: Sequence[Any]) -> Pass:
        return dataclasses.replace(super()._begin(spans, states), states=[state.recurrent for state in states])
