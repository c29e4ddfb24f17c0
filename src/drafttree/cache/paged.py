"""Keys and values behind a page table, kept after use for the next text that starts in the same way."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafttree.backends.ops import PAGE_TOKENS, KvStore, Ops, Span
from drafttree.cache.prefixes import Page
from drafttree.cache.window import WindowPages, WindowTable
from drafttree.text.rewrites import Rewrites

WORTH_SAVING = 16  # A save where a prompt diverges from a cached one must spare this many tokens of prefill.
SPARE_PAGES = 2  # Beyond the limit: one for a probe, and one for the copy of a page that matches in part.
KEPT_TEXTS = 8  # Idle pages may hold this many of the longest text so far, so that long conversations can take turns.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class PagedState:
    """One sequence's page table. Its slots hold the committed tokens, and then the tentative nodes in the order fed."""

    root: Page | None  # The prefix tree in which its pages are published. None if prefixes are not cached.
    length: int = 0  # Committed tokens.
    tokens: list[int] = field(default_factory=list)  # The committed ones, then the tentative ones.
    parents: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    window: WindowTable = field(default_factory=WindowTable)  # For layers with a sliding window.
    # The lengths of the text from which a later one is likely to go on. Windows and recurrent states are kept there.
    saves: Collection[int] = ()


def _slots(pages: Sequence[int], indices: Sequence[int]) -> list[int]:
    return [pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS for index in indices]


class PagedCache:
    """Allocates the pages of a KV store, and caches prefixes in them.

    The store grows as pages are needed. If the back end captures graphs, it gets all that the limit allows at once.

    Texts with a common prefix share its full pages, by reference count. A page that matches only in part is copied.
    A page without users stays idle until it is evicted, least recently used first. A text's pages are released last to
    first, so that a page is never evicted before those that continue it.
    """

    def __init__(self, ops: Ops, store: KvStore, windows: WindowPages | None = None) -> None:
        self._ops = ops
        self.store = store
        self.windows = windows
        self._rewrites = Rewrites()
        self._pages: list[Page] = []
        self.limit(math.inf, 0)

    def limit(self, pages: float, idle_pages: int) -> None:
        self._most_bytes = pages * (self.store.page_bytes + (self.windows.store.page_bytes if self.windows else 0))
        self._most_idle = idle_pages
        if self.windows:
            self.windows.limit(idle_pages)
        if self._ops.limits.buckets and pages < math.inf:
            for store in (self.store, *([self.windows.store] if self.windows else [])):
                self._ops.grow(store, int(pages) + SPARE_PAGES)
        self.clear()

    @property
    def pool_bytes(self) -> int:
        """The memory of all pages, in use or not. It never shrinks."""
        return len(self._pages) * self.store.page_bytes + (self.windows.pool_bytes if self.windows else 0)

    @property
    def _most_pool_bytes(self) -> float:
        """From here on, the pools grow only if they have no idle page to evict."""
        return self._most_bytes

    @property
    def _window_room(self) -> float:
        """The part of that which the other layers leave to the windows."""
        return self._most_pool_bytes - len(self._pages) * self.store.page_bytes

    def expect_rewrites(self, find: Callable[[], Rewrites]) -> None:
        if self._resumes_only_at_saves:
            self._rewrites = find()

    @property
    def _resumes_only_at_saves(self) -> bool:
        return self.windows is not None

    def clear(self) -> None:
        self._pages = [Page(number) for number in range(len(self._pages))]
        self._free = list(range(len(self._pages)))
        self._idle: OrderedDict[Page, None] = OrderedDict()
        if self.windows:
            self.windows.clear()
        self.forget()

    def forget(self) -> None:
        """Starts a new prefix tree. Open states go on publishing to the old one, which is never searched again."""
        self._root = Page() if self._most_idle else None
        while self._idle:
            self._evict()

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    @property
    def pages_in_use(self) -> int:
        return len(self._pages) - len(self._free) - len(self._idle)

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        page.detach()
        self._give_back(page)

    def _give_back(self, page: Page) -> None:
        heapq.heappush(self._free, page.number)
        if self.windows:
            self.windows.drop(page.number)

    def _take(self) -> int:
        is_full = len(self._idle) >= self._most_idle or self.pool_bytes >= self._most_pool_bytes
        if not self._free and self._idle and is_full:
            self._evict()
        if not self._free:
            self._ops.grow(self.store, len(self._pages) + 1)
            self._free.append(len(self._pages))
            self._pages.append(Page(len(self._pages)))
        return self._hold(self._pages[heapq.heappop(self._free)])

    def _hold(self, page: Page) -> int:
        self._idle.pop(page, None)
        page.users += 1
        return page.number

    def _release(self, page: Page) -> None:
        page.users -= 1
        if not page.users and page.parent:
            self._idle[page] = None
        elif not page.users:
            self._give_back(page)

    def _find(self, text: Sequence[int]) -> tuple[list[Page], int]:
        """The pages of the longest cached prefix of `text`, and its length. The last page may match only in part."""
        pages = []
        length = 0
        page = self._root
        while page and length % PAGE_TOKENS == 0:
            page, count = page.nearest(tuple(text[length : length + PAGE_TOKENS]))
            if not count:
                break
            pages.append(page)
            length += count
        return pages, length

    def _reusable(self, text: Sequence[int], pages: Sequence[Page], length: int) -> int:
        """How much of what `_find` found can be gone on from."""
        return self.windows.reusable([page.number for page in pages], length) if self.windows else length

    def cached(self, text: Sequence[int]) -> int:
        return self._reusable(text, *self._find(text))

    def _refresh(self, text: Sequence[int], pages: Sequence[Page], length: int) -> None:
        """Counts what it takes to go on from `length` tokens of a text as just used."""
        if self.windows:
            self.windows.refresh([page.number for page in pages], length)

    def _saves(self, text: Sequence[int], pages: Sequence[Page], reused: int, divergence: int) -> set[int]:
        """The ends of what a chat's later turns will repeat, and where this text leaves a cached one."""
        saves = {self._rewrites.next_turn_start(text)}
        if divergence >= reused + WORTH_SAVING:
            saves.add(divergence)
        if loop_start := self._rewrites.tool_loop_start(text):
            saves.add(loop_start)
            self._refresh(text, pages, loop_start)  # It may lie many turns back.
        return saves

    def open(self, text: Sequence[int] = ()) -> PagedState:
        """A state that holds as much of `text` as is cached."""
        pages, divergence = self._find(text)
        length = self._reusable(text, pages, divergence)
        numbers = [self._hold(page) for page in pages[: pages_for(length)]]
        state = PagedState(self._root, length, list(text[:length]), pages=numbers)
        state.saves = self._saves(text, pages, length, divergence)
        if self.windows:
            state.window = self.windows.open(numbers, length, self._window_room)
        if started := range(length - length % PAGE_TOKENS, length):
            sources, shared = _slots(numbers, started), self._pages[numbers[-1]]
            state.pages[-1] = self._take()
            self._ops.copy_slots(self.store, sources, _slots(state.pages, started))
            self._release(shared)
        return state

    def extend(self, state: PagedState, tokens: Sequence[int], parents: Sequence[int]) -> Span:
        """Adds tentative nodes and their pages. The span has these nodes as its rows."""
        state.tokens.extend(tokens)
        state.parents.extend(parents)
        while len(state.pages) < pages_for(len(state.tokens)):
            state.pages.append(self._take())
        if self.windows:
            self.windows.extend(state.window, len(state.pages), self._window_room)
        return Span(state.pages, state.length, state.parents, len(parents))

    def commit(self, state: PagedState, path: Sequence[int]) -> None:
        """Moves the nodes of `path` into the slots after the committed text, and drops all other tentative nodes."""
        assert [state.parents[node] for node in path] == [-1, *path][:-1], "only a path can be committed"
        start = state.length
        moves = [(start + node, start + depth) for depth, node in enumerate(path) if node != depth]
        if moves:
            sides = list(zip(*moves, strict=True))
            self._ops.copy_slots(self.store, *(_slots(state.pages, side) for side in sides))
            if self.windows:
                self._ops.copy_slots(self.windows.store, *(_slots(state.window.pages, side) for side in sides))
        kept = [state.tokens[start + node] for node in path]
        state.tokens[start:] = kept if self._ops.pending is None else self._ops.pending.resolve(kept)
        self._truncate(state, start + len(path))
        if state.root:
            self._most_idle = max(self._most_idle, KEPT_TEXTS * len(state.pages))
        for index in range(start // PAGE_TOKENS, len(state.pages)):
            self._publish(state, index)
        if self.windows:
            self.windows.slide(state.window, state.length, state.saves)

    def _publish(self, state: PagedState, index: int) -> None:
        """Enters a state's page in the prefix tree. If an identical full page is there, it takes that instead."""
        if not state.root:
            return
        page = self._pages[state.pages[index]]
        parent = self._pages[state.pages[index - 1]] if index else state.root
        tokens = tuple(state.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
        page.detach()
        twin, count = parent.nearest(tokens)
        if count == PAGE_TOKENS:
            state.pages[index] = self._hold(twin)
            self._release(page)
        else:
            page.attach(parent, tokens)
        if self.windows:
            self.windows.publish(state.pages[index], state.window.pages[index])

    def free(self, state: PagedState) -> None:
        self._truncate(state, 0)

    def _truncate(self, state: PagedState, length: int) -> None:
        state.length = length
        state.parents = []
        del state.tokens[length:]
        if self.windows:
            self.windows.truncate(state.window, pages_for(length))
        while len(state.pages) > pages_for(length):
            self._release(self._pages[state.pages.pop()])


class Paged:
    """Gives a model `open`, `commit` and `free`, by passing them on to its `cache`."""

    cache: PagedCache

    def open(self, text: Sequence[int] = (), prompt: Sequence[int] = ()) -> Any:
        return self.cache.open(text)

    def commit(self, state: Any, path: Sequence[int]) -> None:
        self.cache.commit(state, path)

    def free(self, state: Any) -> None:
        self.cache.free(state)
