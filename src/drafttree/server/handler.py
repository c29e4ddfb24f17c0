"""One request to generate, from its first byte to its last. It holds a slot for no longer than its client listens."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import anyio
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.params import Stats
from drafttree.server.bodies import Body, parse_body
from drafttree.server.encoding import encode
from drafttree.server.failure import Failure, log, unexpected
from drafttree.server.metrics import Metrics
from drafttree.server.replica import Service
from drafttree.server.settings import LARGE_BODIES_HELD, LARGE_BODY_BYTES, Settings

WRITE_BYTES = 256 << 10  # A client must read this much within the time for a stall.
GONE = 499  # The status, in logs and metrics, of a request whose client left or stopped reading.
EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ClientGone(Exception):
    pass


@dataclass
class Admission:
    """Admission control: the server's queue length and body memory, counted over all requests."""

    service: Service
    settings: Settings
    metrics: Metrics = field(default_factory=Metrics)
    choices: int = 0  # Accepted, and not yet sent.
    body_bytes: int = 0  # The bodies of the requests under way, in all.
    _scopes: set[anyio.CancelScope] = field(default_factory=set)

    @cached_property
    def parser(self) -> anyio.CapacityLimiter:
        """Large bodies are parsed one at a time, so that the event loop gets its turn between them."""
        return anyio.CapacityLimiter(1)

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

    def check_room(self, choices: int) -> None:
        if self.choices + choices > MAX_RUNNING * self.service.replicas + self.settings.max_queue:
            raise Failure(429, f"The queue is full, with {self.choices} answers under way; try again shortly.")


def refusal(failure: Failure) -> Response:
    return Response(encode(failure.body), failure.status, failure.headers, "application/json")


class CompletionHandler(Response):
    def __init__(self, admission: Admission, kind: type[Body]) -> None:
        super().__init__()
        self._admission, self._kind = admission, kind
        self._arrived = time.perf_counter()
        self._streaming = False
        self._body_bytes = 0
        self._finished: list[Stats] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                with anyio.fail_after(self._admission.settings.stall_seconds):
                    await send(message)
            except OSError:  # TimeoutError is one.
                raise ClientGone from None

        try:
            status = await self._respond(scope, receive, send_in_time)
        except ClientGone:
            status = GONE
        finally:
            self._admission.body_bytes -= self._body_bytes
        self._admission.metrics.requests.labels(status).inc()
        read = sum(stats.prompt_tokens for stats in self._finished)
        written = sum(stats.decode_tokens + 1 for stats in self._finished)
        seconds = time.perf_counter() - self._arrived
        log.info("%s %d, %d tokens in, %d out, %.2f s", scope["path"], status, read, written, seconds)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            with self._admission.until_stopped():
                body = await self._parse(await self._read(scope, receive))
                self._admission.check_model(body.model)
                self._admission.check_room(body.slots)
                whole = await self._answer_while_connected(body, receive, send)
            self._admission.metrics.latency.observe(time.perf_counter() - self._arrived)
            await self._finish(whole, send)
            return 200
        except ClientGone:
            raise
        except Exception as error:
            failure = error if isinstance(error, Failure) else unexpected(error)
        if self._streaming:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % encode(failure.body)})
        else:
            await refusal(failure)(scope, receive, send)
        return failure.status

    async def _read(self, scope: Scope, receive: Receive) -> bytes:
        admission, settings, data = self._admission, self._admission.settings, bytearray()
        announced, more = int(Headers(scope=scope).get("content-length", 0)), True
        with anyio.move_on_after(settings.stall_seconds):
            while max(announced, len(data)) <= settings.max_body_bytes:
                if not more:
                    return bytes(data)
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientGone
                data += message.get("body", b"")
                more = message.get("more_body", False)
                admission.body_bytes += len(data) - self._body_bytes
                self._body_bytes = len(data)
                if len(data) > LARGE_BODY_BYTES and admission.body_bytes > LARGE_BODIES_HELD * settings.max_body_bytes:
                    raise Failure(429, "Too many large requests are under way; try again shortly.")
            raise Failure(413, f"The body has more than {settings.max_body_bytes} bytes; send a shorter one.")
        raise Failure(408, f"The body took over {settings.stall_seconds:g} s to arrive; send it again.")

    async def _parse(self, data: bytes) -> Body:
        if len(data) <= LARGE_BODY_BYTES:
            return parse_body(self._kind, data)
        return await anyio.to_thread.run_sync(parse_body, self._kind, data, limiter=self._admission.parser)

    async def _answer_while_connected(self, body: Body, receive: Receive, send: Send) -> bytes:
        """Answers until the client disconnects.

        It uses a cancel scope, which stays cancelled: `asyncio.wait_for` can swallow a task's one cancellation.
        """

        async def cancel_on_leaving(scope: anyio.CancelScope) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        with anyio.CancelScope() as connected:
            watcher = asyncio.ensure_future(cancel_on_leaving(connected))
            self._admission.choices += body.slots
            try:
                return await self._answer(body, send)
            finally:
                self._admission.choices -= body.slots
                watcher.cancel()
        raise ClientGone

    async def _finish(self, whole: bytes, send: Send) -> None:
        if self._streaming:
            return await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(whole))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(whole), WRITE_BYTES):
            end = start + WRITE_BYTES
            await send({"type": "http.response.body", "body": whole[start:end], "more_body": end < len(whole)})

    async def _answer(self, body: Body, send: Send) -> bytes:
        """Streams, or returns the whole answer."""
        metrics, count, whole = self._admission.metrics, 0, b""
        async with aclosing(self._admission.service.answer(body, self._admission.settings.names[0])) as updates:
            async for update in updates:
                if update.failure:
                    raise update.failure
                count += 1
                if count == 2:
                    metrics.first_token.observe(time.perf_counter() - self._arrived)
                for stats in update.finished:
                    self._finished.append(stats)
                    metrics.finish(stats)
                if not body.stream:
                    whole = b"".join(update.payloads)
                elif count == 1:
                    self._streaming = True
                    await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
                else:
                    events = b"".join(b"data: %b\n\n" % payload for payload in update.payloads)
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        return whole
