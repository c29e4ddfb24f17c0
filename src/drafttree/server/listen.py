"""The socket, and uvicorn on it."""

import asyncio
import math
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn

from drafttree.errors import DrafttreeError, first_line
from drafttree.server.admission import Admission
from drafttree.server.app import create_app
from drafttree.server.connections import (
    ACCEPTED_AT_ONCE,
    GRACE_SECONDS,
    KEEP_ALIVE_SECONDS,
    MAX_CONNECTIONS,
    Connections,
    connection_limit,
    watched_protocol,
)
from drafttree.server.service import Service
from drafttree.server.settings import Settings


def bind(host: str, port: int) -> socket.socket:
    """Takes the port before a model loads, which may be minutes."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        raise DrafttreeError(
            f"Cannot listen on {host!r}, port {port} ({first_line(error)}); give another --host or --port."
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    """Until `open` gives it a service, /health says 503 and other requests wait."""

    def __init__(self, settings: Settings) -> None:
        self._admission = Admission(settings)
        self._connections = Connections(connection_limit(), settings.stall_seconds)
        config = uvicorn.Config(
            create_app(self._admission),
            http=watched_protocol(self._connections),
            loop="asyncio",
            backlog=ACCEPTED_AT_ONCE,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="critical",  # Its messages quote requests and exceptions. Ours quote neither.
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds + GRACE_SECONDS),
        )
        super().__init__(config)

    def open(self, service: Service) -> None:
        self._connections.limit = connection_limit()  # The service holds descriptors too.
        self._admission.service = service

    @contextmanager
    def running(self, listener: socket.socket) -> Iterator[Future[None]]:
        """Serves on a thread of its own. The future is done once the server has stopped."""
        with ThreadPoolExecutor(1, "front") as thread:
            try:
                yield thread.submit(self.run, [listener])
            finally:
                self.force_exit = self.force_exit or self._admission.service is None  # There is nothing to drain.
                self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(MAX_CONNECTIONS)  # asyncio has one number for the kernel's queue and for its own batch.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Ends the answers that outlast the drain. uvicorn would cancel their tasks, which sends a bare 500."""
        asyncio.get_running_loop().call_later(self._admission.settings.drain_seconds, self._admission.stop)
        await super().shutdown(sockets)
        if self.force_exit:  # A second Ctrl-C has cut the drain short.
            self._admission.stop()
            await asyncio.sleep(0.1)


@contextmanager
def serving_in_thread(service: Service, settings: Settings) -> Iterator[str]:
    """Yields the URL of a server on a free port of this machine."""
    with bind("127.0.0.1", 0) as listener:
        server = Server(settings)
        server.open(service)
        with server.running(listener):
            yield url_of(listener)
