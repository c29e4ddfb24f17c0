"""Decides who takes part in the next pass. It counts tokens and pages, and touches no tensor."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from drafttree.engine.request import Request
from drafttree.models.paged import pages_for

PREFILL_ROWS = 192  # Per pass. A multiple of every register tile, and enough to reach the limit of arithmetic.
MAX_RUNNING = 32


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


def pages_needed(request: Request) -> int:
    return pages_for(len(request.tokens) + request.method.budget)


class Scheduler:
    """First come, first served. When the cache is full, the youngest request gives up its pages and waits.

    It reads its text again later, which the invariant kernels turn into the same tokens.
    """

    def __init__(self, pages: int, release: Callable[[Request], None]) -> None:
        self._pages = pages
        self._release = release
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def retire(self) -> None:
        closed = [request for request in self.running if request.closed]
        self.running = [request for request in self.running if request not in closed]
        for request in closed:
            self._release(request)

    def plan(self) -> list[Work]:
        self.retire()
        pages = sum(map(pages_needed, self.running))
        while pages > self._pages and len(self.running) > 1:
            youngest = self.running.pop()
            pages -= pages_needed(youngest)
            self._release(youngest)
            self.waiting.appendleft(youngest)
        while self.waiting and len(self.running) < MAX_RUNNING:
            if self.waiting[0].closed:
                self.waiting.popleft()
                continue
            pages += pages_needed(self.waiting[0])
            if self.running and pages + len(self.running) > self._pages:  # Each running request needs room to grow.
                break
            self.running.append(self.waiting.popleft())

        plan, rows = [], PREFILL_ROWS
        for request in self.running:
            start = request.state.length if request.state else 0
            end = len(request.tokens)
            if request.sampler.generated and start < end - 1:
                end -= 1  # Back from waiting. It resumes with the very step that it would have taken.
            work = Work(request, start, min(end, start + max(rows, 1)))
            if work.decodes:
                plan.append(work)
            elif rows:
                plan.append(work)
                rows -= work.end - start
        return plan
