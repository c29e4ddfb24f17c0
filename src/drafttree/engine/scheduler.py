"""Decides who takes part in the next pass. It counts tokens and pages, and touches no tensor."""

from collections import deque
from typing import NamedTuple, Protocol

from drafttree.cache.prefixes import common_length
from drafttree.engine.footprint import PREFILL_ROWS, Footprint
from drafttree.engine.request import Request

# In place of PREFILL_ROWS while other requests decode, so that their streams stall less. Both are multiples of every
# register tile's rows.
MIXED_PREFILL_ROWS = 48
DRAFTER_ROWS_PER_ROW = 4  # A drafter is at least this much quicker, so it may read this many rows for each of those.
MAX_RUNNING = 32
WORTH_WAITING = 8  # A request waits a pass if another is about to cache this many tokens of its text.


class Work(NamedTuple):
    """A request's text from `start` to `end`, which the target reads in this pass."""

    request: Request
    start: int
    end: int
    samples: bool  # It reaches the end of the text, and so yields a token.
    decodes: bool  # It is only the last token of the request's own output, so that a tree can hang from it.

    @property
    def rows(self) -> int:
        return self.end - self.start


class Plan(NamedTuple):
    work: list[Work]
    drafter_prefill_rows: int  # How much unread text the drafter may read in this step.

    @property
    def decoding(self) -> list[Request]:
        return [work.request for work in self.work if work.decodes]

    @property
    def prefill_rows(self) -> int:
        return sum(work.rows for work in self.work if not work.decodes)


class States(Protocol):
    """Where the requests' keys and values live."""

    def cached(self, request: Request) -> int:
        """How many of a request's tokens the prefix cache holds."""

    def open(self, request: Request) -> None:
        """Sets `request.state`, which starts with those tokens."""

    def release(self, request: Request) -> None:
        """Frees its pages, and sets `request.state` to None."""


class Scheduler:
    """First come, first served. When the cache is full, the youngest request is preempted.

    It frees its pages and waits. It later reads again whatever the cache has lost by then, which the invariant kernels
    turn into the same tokens.
    """

    def __init__(self, pages: int, footprint: Footprint, states: States) -> None:
        self.pages = pages
        self.footprint = footprint
        self._states = states
        self._shortest_first = False
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0

    def retire(self) -> None:
        """Frees the running requests that have closed."""
        closed = [request for request in self.running if request.closed]
        self.running = [request for request in self.running if request not in closed]
        for request in closed:
            self._states.release(request)

    def drop_cancelled(self) -> None:
        """Also looks through the queue, which may be too long to do that in every step."""
        self.retire()
        self.waiting = deque(request for request in self.waiting if not request.closed)

    def _pages_needed(self, request: Request) -> int:
        return self.footprint.pages(len(request.tokens), request.max_draft_nodes)

    def _admit(self) -> None:
        pages = sum(map(self._pages_needed, self.running))
        while pages > self.pages and len(self.running) > 1:
            youngest = self.running.pop()
            pages -= self._pages_needed(youngest)
            self._states.release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        while self.waiting and len(self.running) < MAX_RUNNING:
            pages += self._pages_needed(self.waiting[0])
            if self.running and pages + len(self.running) > self.pages:  # Each running request needs a page to grow.
                break
            self.running.append(self.waiting.popleft())

    def _unread(self, request: Request) -> int:
        return len(request.tokens) - (request.state.length if request.state else self._states.cached(request))

    def _order(self, rows: int) -> list[Request]:
        """Oldest first. While a prompt takes whole passes, every other pass goes to the shortest instead."""
        has_long_prompt = any(request.state and self._unread(request) > rows for request in self.running)
        self._shortest_first = has_long_prompt and not self._shortest_first
        return sorted(self.running, key=self._unread) if self._shortest_first else self.running

    def plan(self) -> Plan:
        self.retire()
        self._admit()
        streams = sum(request.sampler.generated > 0 for request in self.running)
        rows = self.footprint.prefill_rows
        if streams:
            rows = rows * MIXED_PREFILL_ROWS // PREFILL_ROWS
        # The drafter reads for a request that decodes. That stalls another stream only if there are two.
        drafter_rows = DRAFTER_ROWS_PER_ROW * (MIXED_PREFILL_ROWS if streams > 1 else PREFILL_ROWS)

        planned: list[Work] = []
        for request in self._order(rows):
            if not request.state and rows and not any(_caches_text_of(work, request) for work in planned):
                self._states.open(request)
            if not request.state:
                continue
            work = _next_work(request, request.state.length, rows)
            if work.decodes:
                planned.append(work)
            elif rows:
                planned.append(work)
                rows -= work.rows
        return Plan(planned, drafter_rows)


def _next_work(request: Request, start: int, max_rows: int) -> Work:
    length = end = len(request.tokens)
    has_output = request.sampler.generated > 0
    if has_output and start < length - 1:
        end -= 1  # Back from preemption. It stops short, to resume with the very step that it would have taken.
    end = min(end, start + max(max_rows, 1))
    return Work(request, start, end, samples=end == length, decodes=has_output and start == length - 1)


def _caches_text_of(work: Work, request: Request) -> bool:
    """Whether this work is a part of the request's own text, which the next pass will then find in the cache."""
    if work.rows < WORTH_WAITING:
        return False
    in_common = min(common_length(work.request.tokens, request.tokens), request.reusable)
    return in_common >= work.start + WORTH_WAITING
