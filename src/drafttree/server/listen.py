"""The socket, and uvicorn on it."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from drafttree.errors import DrafttreeError, first_line
from drafttree.server.app import create_app
from drafttree.server.replica import Service
from drafttree.server.settings import Settings

KEEP_ALIVE_SECONDS = 30  # Longer than clients keep idle connections, so that they close first.


def bind(host: str, port: int) -> socket.socket:
    """Takes the port before a model loads, which may be minutes. Connections wait until the server runs."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        raise DrafttreeError(
            f"Cannot listen on {host!r}, port {port} ({first_line(error)}); give another --host or --port."
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def make_server(service: Service, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service, settings),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",  # Its messages quote requests and exceptions. Ours quote neither.
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,  # type: ignore[arg-type]
    )
    return uvicorn.Server(config)


@contextmanager
def serving_in_thread(service: Service, settings: Settings) -> Iterator[str]:
    """Yields the URL of a server on a free port of this machine."""
    with bind("127.0.0.1", 0) as listener:
        server = make_server(service, settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()
