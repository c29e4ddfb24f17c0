"""Keys and values behind a page table."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from drafttree.backends.ops import PAGE_TOKENS, Cache, Ops, Span


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class PagedState:
    length: int = 0
    parents: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    def slot(self, index: int) -> int:
        return self.pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS


class PagedCache:
    """Makes pages as they are needed, and reuses those that are given back."""

    def __init__(self, ops: Ops, store: Cache) -> None:
        self._ops = ops
        self.store = store
        self._made = 0
        self._free: list[int] = []

    @property
    def pages_in_use(self) -> int:
        return self._made - len(self._free)

    def extend(self, state: PagedState, parents: Sequence[int]) -> Span:
        """Makes room for more tentative nodes."""
        state.parents.extend(parents)
        while len(state.pages) < pages_for(state.length + len(state.parents)):
            if not self._free:
                self._ops.grow(self.store, self._made + 1)
                self._free.append(self._made)
                self._made += 1
            state.pages.append(heapq.heappop(self._free))
        return Span(state.pages, state.length, state.parents, len(parents))

    def commit(self, state: PagedState, path: Sequence[int]) -> None:
        assert [state.parents[node] for node in path] == [-1, *path][:-1], "only a path can be committed"
        moves = [(state.length + node, state.length + depth) for depth, node in enumerate(path) if node != depth]
        if moves:
            sources, targets = ([state.slot(index) for index in side] for side in zip(*moves, strict=True))
            self._ops.copy_slots(self.store, sources, targets)
        self.truncate(state, state.length + len(path))

    def truncate(self, state: PagedState, length: int) -> None:
        state.length, state.parents = length, []
        while len(state.pages) > pages_for(length):
            heapq.heappush(self._free, state.pages.pop())

    def clear(self) -> None:
        self._free = list(range(self._made))
