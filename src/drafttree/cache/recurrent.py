"""The cache of models with recurrent layers: pages, and a recurrent state per sequence.

A recurrent state cannot be cut back to a shorter text, so a prefix is reused only where a snapshot was saved.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from drafttree.backends.ops import KvStore, Mixer, Ops, Recurrent
from drafttree.cache.paged import PagedCache, PagedState
from drafttree.cache.prefixes import Page
from drafttree.cache.window import WindowPages

MOST_SAVED = 32  # Snapshots that are kept for later texts...
SAVED_FRACTION = 0.25  # ...for which idle pages leave up to this fraction of the cache's memory.
LEAST_SAVED = 3  # These are kept even if pages take all of it: one conversation's next turn needs one of them.


@dataclass(eq=False)
class HybridState(PagedState):
    recurrent: Recurrent | None = None  # None once it is freed.


class HybridCache(PagedCache):
    """Takes a snapshot at each of a state's `saves`, and at a text's end.

    The tree of pages finds the point of divergence, so even a model without attention has pages, of a dummy shape.
    """

    def __init__(self, ops: Ops, store: KvStore, mixers: Sequence[Mixer], windows: WindowPages | None = None) -> None:
        self._mixers = mixers
        self.state_bytes = ops.recurrent(mixers).bytes
        super().__init__(ops, store, windows)

    @property
    def _resumes_only_at_saves(self) -> bool:
        return True

    @property
    def _most_pool_bytes(self) -> float:
        return self._most_bytes - min(MOST_SAVED * self.state_bytes, SAVED_FRACTION * self._most_bytes)

    def forget(self) -> None:
        super().forget()
        self._saved: OrderedDict[tuple[int, ...], Recurrent] = OrderedDict()

    def _reusable(self, text: Sequence[int], pages: Sequence[Page], length: int) -> int:
        known = tuple(text[:length])
        for saved in sorted((len(saved) for saved in self._saved if known[: len(saved)] == saved), reverse=True):
            if super()._reusable(text, pages, saved) == saved:
                return saved
        return 0

    def _refresh(self, text: Sequence[int], pages: Sequence[Page], length: int) -> None:
        known = tuple(text[:length])
        if start := max((saved for saved in self._saved if known[: len(saved)] == saved), key=len, default=None):
            self._saved.move_to_end(start)
            super()._refresh(text, pages, len(start))

    def open(self, text: Sequence[int] = ()) -> HybridState:
        paged = super().open(text)
        if start := tuple(paged.tokens):
            self._saved.move_to_end(start)
        ops, mixers = self._ops, self._mixers
        return HybridState(
            **{field.name: getattr(paged, field.name) for field in dataclasses.fields(paged)},
            recurrent=ops.snapshot(mixers, self._saved[start], []) if start else ops.recurrent(mixers),
        )

    def _save(self, state: PagedState, length: int, recurrent: Recurrent) -> None:
        if length and state.root is self._root:
            text = tuple(state.tokens[:length])
            self._saved[text] = recurrent
            self._saved.move_to_end(text)
            fitting = (self._most_bytes - self.pool_bytes) / max(1, self.state_bytes)
            while len(self._saved) > max(LEAST_SAVED, min(MOST_SAVED, fitting)):
                self._saved.popitem(last=False)

    def commit(self, state: Any, path: Sequence[int]) -> None:
        start = state.length
        super().commit(state, path)
        for length in sorted(state.saves):
            if state.root and start < length <= state.length:
                self._save(state, length, self._ops.snapshot(self._mixers, state.recurrent, path[: length - start]))
        self._ops.replay(self._mixers, state.recurrent, path)

    def free(self, state: Any) -> None:
        if state.root and state.length:
            self._ops.replay(self._mixers, state.recurrent, [])
            self._save(state, state.length, state.recurrent)
        state.recurrent = None
        super().free(state)
