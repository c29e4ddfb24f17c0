"""The pages of sliding-window layers. A sequence holds only those that its window still covers.

Each stands beside the page of the other layers that holds the same tokens. Once no sequence holds it, it stays idle for
a while, as those do. A cached prefix can be reused where the window before its end is still whole.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from drafttree.backends.ops import PAGE_TOKENS, KvStore, Ops

KEPT_WINDOWS = 4  # Idle pages may fill this many windows...
KEPT_FRACTION = 0.25  # ...or this fraction of the other layers' idle pages, if that is more.
SAVED_WINDOWS = 24  # Those from which a text is likely to go on may fill this many: three each for eight conversations.


@dataclass
class WindowTable:
    """One sequence's window pages, by the same indices as its other pages. Those before `first` are stand-ins."""

    pages: list[int] = field(default_factory=list)
    first: int = 0


class WindowPages:
    def __init__(self, ops: Ops, store: KvStore, window: int) -> None:
        self._ops = ops
        self.store = store
        self.window = window
        self._users: list[int] = []  # By page.
        self.limit(0)

    def limit(self, idle_pages: int) -> None:
        """As `PrefixCache.limit`."""
        window_pages = self.window / PAGE_TOKENS + 1
        self._most_idle = min(idle_pages, max(KEPT_WINDOWS * window_pages, KEPT_FRACTION * idle_pages))
        self._most_saved = max(self._most_idle, SAVED_WINDOWS * window_pages)
        self.clear()

    def clear(self) -> None:
        self._users = [0] * len(self._users)
        self._free = list(range(len(self._users)))
        self._idle: OrderedDict[int, bool] = OrderedDict()  # Whether each is saved. The first is evicted first.
        self._beside: dict[int, int] = {}  # From a published page of the other layers to its window page.
        self._owners: dict[int, int] = {}  # The reverse.

    @property
    def pages_in_use(self) -> int:
        return len(self._users) - len(self._free) - len(self._idle)

    @property
    def pool_bytes(self) -> int:
        return len(self._users) * self.store.page_bytes

    def first_needed(self, length: int) -> int:
        """The index of the first page that the token after `length` committed ones can see."""
        return max(0, length - self.window + 1) // PAGE_TOKENS

    def reusable(self, owners: Sequence[int], length: int) -> int:
        """The longest part of a cached prefix whose window is whole. `owners` are its pages in the other layers."""
        for index in reversed(range(len(owners))):
            if index < self.first_needed(length):
                break
            if owners[index] not in self._beside:
                length = min(length, index * PAGE_TOKENS)
        return length

    def refresh(self, owners: Sequence[int], length: int) -> None:
        """Puts what is left of the window before `length` last in the order of eviction."""
        for owner in owners[self.first_needed(length) : length // PAGE_TOKENS + 1]:
            if (page := self._beside.get(owner)) is not None:
                self._release(self._hold(page))

    def open(self, owners: Sequence[int], length: int, room: float) -> WindowTable:
        """The table of a prefix that is `reusable`. A page that it fills only in part is copied."""
        first = self.first_needed(length)
        table = WindowTable([0] * first + [self._hold(self._beside[owner]) for owner in owners[first:]], first)
        if started := length % PAGE_TOKENS:
            source, table.pages[-1] = table.pages[-1], self._take(room)
            slots = (range(page * PAGE_TOKENS, page * PAGE_TOKENS + started) for page in (source, table.pages[-1]))
            self._ops.copy_slots(self.store, *slots)
            self._release(source)
        return table

    def extend(self, table: WindowTable, pages: int, room: float) -> None:
        """Idle pages give way once the pool has `room` bytes."""
        while len(table.pages) < pages:
            table.pages.append(self._take(room))

    def truncate(self, table: WindowTable, pages: int) -> None:
        while len(table.pages) > pages:
            page = table.pages.pop()
            if len(table.pages) >= table.first:
                self._release(page)

    def slide(self, table: WindowTable, length: int, saves: Collection[int]) -> None:
        """Gives up the pages behind the window. All are evicted first, but for the windows that end at `saves`."""
        while table.first < self.first_needed(length):
            is_saved = any(self.first_needed(save) <= table.first <= save // PAGE_TOKENS for save in saves)
            self._release(table.pages[table.first], evict_first=not is_saved)
            table.pages[table.first] = 0
            table.first += 1

    def publish(self, owner: int, page: int) -> None:
        """Puts a page beside one of the other layers, unless that has one."""
        if owner not in self._beside:
            self._beside.pop(self._owners.get(page, -1), None)
            self._beside[owner] = page
            self._owners[page] = owner

    def drop(self, owner: int) -> None:
        """Forgets what stands beside a page of the other layers."""
        if (page := self._beside.pop(owner, None)) is not None:
            del self._owners[page]
            if page in self._idle:
                del self._idle[page]
                heapq.heappush(self._free, page)

    def _take(self, room: float) -> int:
        if not self._free and self._idle:
            page, is_saved = next(iter(self._idle.items()))
            if len(self._idle) >= (self._most_saved if is_saved else self._most_idle) or self.pool_bytes >= room:
                self.drop(self._owners[page])
        if not self._free:
            self._ops.grow(self.store, len(self._users) + 1)
            self._free.append(len(self._users))
            self._users.append(0)
        return self._hold(heapq.heappop(self._free))

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def _release(self, page: int, evict_first: bool = False) -> None:
        self._users[page] -= 1
        if not self._users[page] and page in self._owners:
            self._idle[page] = not evict_first
            self._idle.move_to_end(page, last=not evict_first)
        elif not self._users[page]:
            heapq.heappush(self._free, page)
