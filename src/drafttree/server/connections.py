"""Keeps connections that say nothing from taking every file descriptor."""

import asyncio
import resource
from typing import Any

import psutil
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 2048
ACCEPTED_AT_ONCE = 16  # A few such batches are open before anyone counts them.
SPARE_DESCRIPTORS = 8 * ACCEPTED_AT_ONCE  # For those, and for the pipes of workers.
KEEP_ALIVE_SECONDS = 30  # Longer than clients keep idle connections, so that they close first.
GRACE_SECONDS = 2  # For the application to send its own timeout.


def connection_limit() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    free = descriptors - psutil.Process().num_fds() - SPARE_DESCRIPTORS
    return int(min(MAX_CONNECTIONS, max(ACCEPTED_AT_ONCE, free)))


class Connections:
    """A connection is idle while we wait for its client: for a request, for a body, or to read an answer's end.

    An idle one is dropped when its time is up, or when there are too many and it has been idle for longest.
    """

    def __init__(self, limit: int, stall_seconds: float) -> None:
        self.limit, self.stall_seconds = limit, stall_seconds
        self._open: set[asyncio.Transport] = set()
        self._idle: dict[asyncio.Transport, asyncio.TimerHandle] = {}  # Oldest first.

    def add(self, transport: asyncio.Transport) -> None:
        self._open.add(transport)
        self.mark_idle(transport, self.stall_seconds)
        if len(self._open) > self.limit:
            self._drop(next(iter(self._idle)))

    def remove(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self.mark_busy(transport)

    def mark_busy(self, transport: asyncio.Transport) -> None:
        if timer := self._idle.pop(transport, None):
            timer.cancel()

    def mark_idle(self, transport: asyncio.Transport, seconds: float) -> None:
        self.mark_busy(transport)
        if transport in self._open:
            self._idle[transport] = asyncio.get_running_loop().call_later(seconds, self._drop, transport)

    def _drop(self, transport: asyncio.Transport) -> None:
        self.remove(transport)
        transport.abort()


def watched_protocol(connections: Connections) -> type[asyncio.Protocol]:
    """uvicorn's HTTP protocol, reporting to `connections`."""

    class Watched(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._application: Any = self.app
            self.app = self._handle
            connections.add(transport)

        def connection_lost(self, exc: Exception | None) -> None:
            connections.remove(self.transport)
            super().connection_lost(exc)

        async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
            async def receive_body() -> Message:
                message = await receive()
                if message["type"] == "http.request" and not message.get("more_body"):
                    connections.mark_busy(self.transport)
                return message

            connections.mark_idle(self.transport, connections.stall_seconds + GRACE_SECONDS)
            try:
                await self._application(scope, receive_body, send)
            finally:
                if self.scope is scope:  # Otherwise the next request has begun.
                    connections.mark_idle(self.transport, KEEP_ALIVE_SECONDS + GRACE_SECONDS)

    return Watched
