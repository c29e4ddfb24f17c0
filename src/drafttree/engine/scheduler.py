"""Decides who takes part in the next pass. It counts tokens and pages, and touches no tensor."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from drafttree.cache.paged import pages_for
from drafttree.cache.prefixes import common_length
from drafttree.engine.request import Request

# Rows of prompts per pass. Both are multiples of every register tile, and the first reaches the limit of arithmetic.
PREFILL_ROWS = 192
MIXED_PREFILL_ROWS = 48  # While others decode: their streams then stall less, and ride along more often.
MAX_RUNNING = 32
WORTH_WAITING = 8  # Tokens that another request is about to leave in the cache.


class Work(NamedTuple):
    """The text from `start` to `end` goes through the target. A request that has reached its end samples."""

    request: Request
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.request.tokens)

    @property
    def decodes(self) -> bool:
        return self.samples and self.end - self.start == 1 and self.request.sampler.generated > 0


class Scheduler:
    """First come, first served. When the cache is full, the youngest request gives up its pages and waits.

    It reads again whatever the cache has lost by then, which the invariant kernels turn into the same tokens.
    """

    def __init__(
        self,
        pages: int,
        state_pages: int,
        cached: Callable[[Sequence[int]], int],
        open: Callable[[Request], None],
        release: Callable[[Request], None],
    ) -> None:
        self.pages, self._state_pages = pages, state_pages
        self._cached, self._open, self._release = cached, open, release
        self._shortest_first = False
        self.waiting: deque[Request] = deque()  # Any thread may append.
        self.running: list[Request] = []
        self.preemptions = 0

    def retire(self) -> None:
        closed = [request for request in self.running if request.closed]
        self.running = [request for request in self.running if request not in closed]
        for request in closed:
            self._release(request)
        for request in self.waiting.copy():
            if request.closed:
                self.waiting.remove(request)

    def _needs(self, request: Request) -> int:
        return self._state_pages + pages_for(len(request.tokens) + request.method.budget)

    def _admit(self) -> None:
        pages = sum(map(self._needs, self.running))
        while pages > self.pages and len(self.running) > 1:
            youngest = self.running.pop()
            pages -= self._needs(youngest)
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        while self.waiting and len(self.running) < MAX_RUNNING:
            pages += self._needs(self.waiting[0])
            if self.running and pages + len(self.running) > self.pages:  # Each running request needs room to grow.
                break
            self.running.append(self.waiting.popleft())

    def _unread(self, request: Request) -> int:
        return len(request.tokens) - (request.state.length if request.state else self._cached(request.reusable))

    def _order(self, rows: int) -> list[Request]:
        """While a prompt is taking whole passes, every other pass goes to the shortest, so that it blocks nobody."""
        long = any(request.state and self._unread(request) > rows for request in self.running)
        self._shortest_first = long and not self._shortest_first
        return sorted(self.running, key=self._unread) if self._shortest_first else self.running

    def plan(self) -> list[Work]:
        self.retire()
        self._admit()
        decoding = any(request.sampler.generated for request in self.running)
        plan: list[Work] = []
        rows = MIXED_PREFILL_ROWS if decoding else PREFILL_ROWS
        for request in self._order(rows):
            if not request.state and rows and not any(_reads_for(work, request) for work in plan):
                self._open(request)
            if not request.state:
                continue
            start, end = request.state.length, len(request.tokens)
            if request.sampler.generated and start < end - 1:
                end -= 1  # Back from waiting. It resumes with the very step that it would have taken.
            work = Work(request, start, min(end, start + max(rows, 1)))
            if work.decodes:
                plan.append(work)
            elif rows:
                plan.append(work)
                rows -= work.end - start
        return plan


def _reads_for(work: Work, request: Request) -> bool:
    """Whether this work is a part of the request's own text, which the next pass will then find in the cache."""
    if work.end - work.start < WORTH_WAITING:
        return False
    return common_length(work.request.tokens, request.reusable) >= work.start + WORTH_WAITING
