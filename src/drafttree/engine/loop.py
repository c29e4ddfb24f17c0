"""The one loop that drives the engine, for any number of threads.

The loop starts no thread. Whoever waits for output takes steps, for everyone, until its own output has come. The others
sleep until the end of the step. The server is one such caller, which never stops waiting.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from drafttree.backends import forks
from drafttree.engine.engine import Engine
from drafttree.engine.request import Item, Request
from drafttree.errors import DrafttreeError, is_out_of_memory

CLOSED = "This LLM has been closed; make a new one."


class Occupancy(NamedTuple):
    running: int
    waiting: int
    preemptions: int
    used_pages: int
    idle_pages: int
    most_pages: int


class _Turn:
    """One call's right to use the engine."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._submitted: deque[Request] = deque()  # Not yet in the scheduler's queue.
        self._has_cancelled = False
        self._forked = False
        self._closes_after_step = False
        self._changed = threading.Condition()  # Held only for moments, never during a step.
        self._owner: _Turn | None = None
        self._urgent = 0  # Calls that wait to use it for something other than a step. They go first.
        forks.watch(self)

    @property
    def is_closed(self) -> bool:
        return self._engine is None

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise DrafttreeError(CLOSED)
        return self._engine

    def submit(self, requests: Iterable[Request]) -> None:
        """Never waits for a step. The requests join the next one that has room."""
        with self._changed:
            if self.is_closed:
                raise DrafttreeError(CLOSED)
            self._submitted.extend(requests)
            self._changed.notify_all()

    def cancel(self, requests: Iterable[Request]) -> None:
        """Never waits for a step. The requests' pages are freed now, or else by the step under way or the next one.

        The garbage collector may call this in the middle of a step, when it closes an abandoned stream.
        """
        for request in requests:
            request.cancel()
            self._has_cancelled = True
        turn = _Turn()
        try:
            with self._changed:
                if self._owner or not self._engine or not self._has_cancelled:
                    return
                self._owner = turn
            self._update_queue()
        finally:
            self._end(turn)

    def drive(self, until: Callable[[], bool]) -> None:
        """Takes steps, or waits while another thread does, until the condition holds. Call `wake` if it changes."""
        self._check_not_in_step()
        turn = _Turn()
        try:
            while not until():
                with self._changed:
                    self._changed.wait_for(lambda: until() or self._may_step())
                    if until():
                        return
                    self._owner = turn
                try:
                    self._step()
                finally:
                    self._end(turn)
                if self._closes_after_step:
                    self.close()
        finally:
            self._end(turn)  # Ctrl-C may have come just before or just after a step.

    @property
    def _is_in_own_step(self) -> bool:
        """Whether this call comes from inside a step: from a signal handler, or from a user's drafter."""
        owner = self._owner
        return owner is not None and owner.thread == threading.get_ident()

    def _check_not_in_step(self) -> None:
        if self._is_in_own_step:
            raise DrafttreeError("An LLM cannot be used from inside its own step; use another one, or another thread.")

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _may_step(self) -> bool:
        if self._owner or self._urgent:
            return False
        scheduler = self.engine.scheduler
        return bool(self._submitted or scheduler.waiting or scheduler.running)

    def _end(self, turn: _Turn) -> None:
        with self._changed:
            if self._owner is turn:
                self._owner = None
                self._changed.notify_all()

    def _update_queue(self) -> None:
        scheduler = self.engine.scheduler
        while self._submitted:
            scheduler.waiting.append(self._submitted.popleft())
        if self._has_cancelled:
            self._has_cancelled = False
            scheduler.drop_cancelled()

    def _step(self) -> None:
        engine = self.engine
        if self._forked and not engine.target.ops.survives_fork:
            raise DrafttreeError(
                f"This LLM was made before a fork, which {engine.target.ops.name} does not survive; "
                "make it in the child, or start processes with 'spawn'."
            )
        try:
            self._update_queue()
            engine.step()
        except BaseException as error:
            engine.abandon(type(error).__name__)
            if is_out_of_memory(error):
                raise DrafttreeError("Memory ran out while generating; lower cache_bytes or max_context.") from error
            raise

    @contextmanager
    def between_steps(self) -> Iterator[Engine]:
        """Waits for the step under way, and holds up the next one."""
        self._check_not_in_step()
        turn = _Turn()
        try:
            with self._changed:
                self._urgent += 1
                try:
                    self._changed.wait_for(lambda: not self._owner)
                    self._owner = turn
                finally:
                    self._urgent -= 1
                    self._changed.notify_all()
            yield self.engine
        finally:
            self._end(turn)

    def close(self) -> None:
        """Fails every request, and lets go of the engine."""
        if self._is_in_own_step:
            self._closes_after_step = True
            return
        with self.between_steps() as engine, self._changed:
            self._update_queue()
            for request in (*engine.scheduler.running, *engine.scheduler.waiting):
                request.fail(DrafttreeError(CLOSED))
            engine.scheduler.drop_cancelled()
            self._engine = None

    def after_fork(self) -> None:
        """The child keeps the cached prefixes, unless another thread was in the middle of a step."""
        was_stepping = self._owner is not None
        self._changed = threading.Condition()
        self._owner, self._urgent = None, 0
        self._forked = True
        if was_stepping and self._engine:
            self._engine.abandon("a fork")

    def occupancy(self) -> Occupancy:
        scheduler = self.engine.scheduler
        caches = [network.cache for network in self.engine.networks]
        return Occupancy(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._submitted),
            preemptions=scheduler.preemptions,
            used_pages=sum(cache.pages_in_use for cache in caches),
            idle_pages=sum(cache.idle_pages for cache in caches),
            most_pages=scheduler.pages * len(caches),
        )


class RequestGroup:
    """One caller's requests, with a single queue for all of their output. Closing it cancels those that are left."""

    def __init__(self, loop: EngineLoop, on_output: Callable[[], None] | None = None) -> None:
        """`on_output` is called in the middle of a step, by the thread that takes it, when the queue gets an item."""
        self._loop = loop
        self._on_output = on_output
        self._queue: deque[tuple[Request, Item]] = deque()
        self._indices: dict[Request, int] = {}  # The number of each request whose last item has not been polled.
        self.submitted = 0

    def __len__(self) -> int:
        """How many are unfinished."""
        return len(self._indices)

    def submit(self, requests: Iterable[Request]) -> None:
        """The requests are numbered from 0, in the order submitted."""
        requests = list(requests)
        for request in requests:
            request.deliver_to(self._deliver)
            self._indices[request] = self.submitted
            self.submitted += 1
        self._loop.submit(requests)

    def _deliver(self, request: Request, item: Item) -> None:
        self._queue.append((request, item))
        if self._on_output:
            self._on_output()

    def poll(self) -> Iterator[tuple[int, Item]]:
        """The output so far, each item with its request's number. It takes no step."""
        for _ in range(len(self._queue)):
            request, item = self._queue.popleft()
            if request in self._indices:  # Ctrl-C just after a result adds an error, which is dropped.
                is_last = isinstance(item, DrafttreeError) or item.result is not None
                yield self._indices.pop(request) if is_last else self._indices[request], item

    def wait(self) -> None:
        """Drives the engine until there is output to poll."""
        self._loop.drive(until=lambda: bool(self._queue))

    def __iter__(self) -> Iterator[tuple[int, Item]]:
        while self._indices:
            self.wait()
            yield from self.poll()

    def close(self) -> None:
        self._loop.cancel(list(self._indices))
