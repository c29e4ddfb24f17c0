"""Admission control: the server's queue length and body memory, counted over all requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import anyio

from drafttree.engine.loop import Occupancy
from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.server.failure import Failure
from drafttree.server.metrics import Metrics
from drafttree.server.service import Service
from drafttree.server.settings import Settings

POLL_SECONDS = 0.1


@dataclass
class Admission:
    settings: Settings
    service: Service | None = None  # None while the model loads. Another thread sets it.
    metrics: Metrics = field(default_factory=Metrics)
    choices: int = 0  # Accepted, and not yet sent.
    body_bytes: int = 0  # The bodies of the requests under way, in all.
    _scopes: set[anyio.CancelScope] = field(default_factory=set)

    @cached_property
    def parser(self) -> anyio.CapacityLimiter:
        """Large bodies are parsed one at a time, so that the event loop gets its turn between them."""
        return anyio.CapacityLimiter(1)

    async def loaded(self) -> Service:
        while self.service is None:
            await anyio.sleep(POLL_SECONDS)
        return self.service

    async def occupancy(self) -> list[Occupancy]:
        return await self.service.occupancy() if self.service else []

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)
        if scope.cancelled_caught:
            raise Failure(503, "The server is shutting down; send the request again.")

    def stop(self) -> None:
        """Ends the requests under way, each with an error for its client."""
        for scope in self._scopes:
            scope.cancel()

    def check_model(self, name: str | None) -> None:
        if name and name.casefold() not in map(str.casefold, self.settings.names):
            message = f"The model {name!r:.80} is not served here; ask for {self.settings.names[0]!r}."
            raise Failure(404, message, "model", "model_not_found")

    @contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        """Takes places in the queue, or refuses."""
        replicas = self.service.replicas if self.service else 1
        if self.choices + choices > MAX_RUNNING * replicas + self.settings.max_queue:
            raise Failure(429, f"The queue is full, with {self.choices} answers under way; try again shortly.")
        self.choices += choices
        try:
            yield
        finally:
            self.choices -= choices
