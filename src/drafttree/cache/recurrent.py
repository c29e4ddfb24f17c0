"""The cache of models with Mamba-2 layers: pages, and a recurrent state per sequence.

A recurrent state cannot be cut back to a shorter text, so a prefix is reused only where a snapshot was saved.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from drafttree.backends.ops import KvStore, Mixer, Ops, Recurrent
from drafttree.cache.paged import PagedCache, PagedState

MOST_SAVED = 32  # Snapshots that are kept for later texts...
SAVED_FRACTION = 0.25  # ...and the most that they take, as a fraction of the pages' memory.
WORTH_SAVING = 16  # A snapshot where a prompt diverges from a cached one must save this many tokens of prefill.


@dataclass(eq=False)
class HybridState(PagedState):
    recurrent: Recurrent | None = None  # None once it is freed.
    saves: Collection[int] = ()  # The lengths of the text at which to take a snapshot.


class HybridCache(PagedCache):
    """Takes a snapshot before a prompt's last token, at a text's end, and where a prompt diverges from a cached one.

    The tree of pages finds the point of divergence, so even a model without attention has pages, of a dummy shape.
    """

    def __init__(self, ops: Ops, store: KvStore, mixers: Sequence[Mixer]) -> None:
        self._mixers = mixers
        self.state_bytes = ops.recurrent(mixers).bytes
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
        saves = {len(text)}
        if divergence >= len(start) + WORTH_SAVING:
            saves.add(divergence)
        return HybridState(
            **{field.name: getattr(paged, field.name) for field in dataclasses.fields(paged)},
            recurrent=self._saved[start].copy() if start else self._ops.recurrent(self._mixers),
            saves=saves,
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
