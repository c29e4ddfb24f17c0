"""One request with a body, from its first byte to its last. It holds a slot for no longer than its client listens."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

import anyio
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from drafttree.params import Stats
from drafttree.server.admission import Admission
from drafttree.server.bodies import Generation, Query
from drafttree.server.encoding import encode
from drafttree.server.failure import Failure, error_response, log, unexpected
from drafttree.server.service import Accepted, Delta
from drafttree.server.settings import LARGE_BODIES_HELD, LARGE_BODY_BYTES, QUIET_SECONDS
from drafttree.server.writer import Writer

T = TypeVar("T")
Parser = Callable[[bytes], Generation | Query]

WRITE_BYTES = 256 << 10  # A client must read this much within the time for a stall.
GONE = 499  # The status, in logs and metrics, of a request whose client left or stopped reading.
EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ClientGone(Exception):
    pass


async def while_connected(receive: Receive, work: Callable[[], Awaitable[T]]) -> T:
    """Does the work, unless the client disconnects first.

    It uses a cancel scope, which stays cancelled: `asyncio.wait_for` can swallow a task's one cancellation.
    """

    async def cancel_on_leaving(scope: anyio.CancelScope) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as connected:
        watcher = asyncio.ensure_future(cancel_on_leaving(connected))
        try:
            return await work()
        finally:
            watcher.cancel()
    raise ClientGone


class Handler(Response):
    def __init__(self, admission: Admission, parser: Parser) -> None:
        super().__init__()
        self._admission = admission
        self._parser = parser
        self._arrived = time.perf_counter()
        self._stream: Writer | None = None  # Set once a stream has begun.
        self._body_bytes = 0
        self._has_output = False
        self._is_logged = True
        self._finished: list[Stats] = []
        self._failure: Failure | None = None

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
        if not self._is_logged and not self._failure:
            return
        self._admission.metrics.requests.labels(status).inc()
        read = sum(stats.prompt_tokens for stats in self._finished)
        written = sum(stats.decode_tokens + 1 for stats in self._finished)
        seconds = time.perf_counter() - self._arrived
        reason = f": {self._failure.reason}" if self._failure else ""
        log.info("%s %d, %d tokens in, %d out, %.2f s%s", scope["path"], status, read, written, seconds, reason)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            with self._admission.until_stopped():
                body = await self._parse(await self._read(scope, receive))
                self._is_logged = body.is_logged
                self._admission.check_model(body.model)
                if isinstance(body, Query):
                    rest = await while_connected(receive, lambda: self._query(body))
                else:
                    rest = await while_connected(receive, lambda: self._generate(body, send))
            await self._finish(rest, send)
            return 200
        except ClientGone:
            raise
        except Exception as error:
            self._failure = failure = error if isinstance(error, Failure) else unexpected(error)
            failure.__traceback__ = None  # It would hold this handler, and so the body, in a cycle.
        if self._stream:
            await send({"type": "http.response.body", "body": self._stream.fail(failure)})
        else:
            await error_response(failure, scope)(scope, receive, send)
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

    async def _parse(self, data: bytes) -> Generation | Query:
        def parse() -> Generation | Query:
            body = self._parser(data)
            if isinstance(body, Generation):
                _ = body.spec  # It is cached, and takes as long as parsing does.
            return body

        if len(data) <= LARGE_BODY_BYTES:
            return parse()
        return await anyio.to_thread.run_sync(parse, limiter=self._admission.parser)

    async def _finish(self, rest: bytes, send: Send) -> None:
        if not self._stream:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(rest))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(rest) or 1, WRITE_BYTES):
            end = start + WRITE_BYTES
            await send({"type": "http.response.body", "body": rest[start:end], "more_body": end < len(rest)})

    async def _query(self, body: Query) -> bytes:
        with self._admission.holding(1):
            service = await self._admission.loaded()
            answer = await service.run(body.answer, body.is_large)
        if isinstance(answer, Failure):
            raise answer
        return encode(answer)

    async def _generate(self, body: Generation, send: Send) -> bytes:
        """Returns what is left to send: a stream's end, or the whole answer."""

        async def write(method: Callable[..., bytes], *arguments: Any) -> bytes:
            """Logprobs take long to write, and /health must answer meanwhile."""
            return await anyio.to_thread.run_sync(method, *arguments) if body.spec.has_logprobs else method(*arguments)

        admission = self._admission
        sent_at = time.monotonic()
        with admission.holding(body.spec.slots):
            service = await admission.loaded()
            async with aclosing(service.generate(body.spec)) as updates:
                async for update in updates:
                    if isinstance(update, Failure):
                        raise update
                    if isinstance(update, Accepted):
                        writer = await self._begin(body, update, send)
                        events = writer.begin()
                    else:
                        self._measure(update)
                        events = await write(writer.add, update)
                    if self._stream and (events or time.monotonic() - sent_at >= QUIET_SECONDS):
                        events = events or writer.keep_alive()
                        await send({"type": "http.response.body", "body": events, "more_body": True})
                        sent_at = time.monotonic()
            rest = await write(writer.end)
        admission.metrics.latency.observe(time.perf_counter() - self._arrived)
        return rest

    async def _begin(self, body: Generation, accepted: Accepted, send: Send) -> Writer:
        accepted = accepted._replace(warnings=[*body.warnings.messages, *accepted.warnings])
        writer = body.writer(self._admission.settings.names[0], accepted)
        if writer.streams:
            self._stream = writer
            await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        return writer

    def _measure(self, deltas: list[Delta]) -> None:
        metrics = self._admission.metrics
        if deltas and not self._has_output:
            self._has_output = True
            metrics.first_token.observe(time.perf_counter() - self._arrived)
        for delta in deltas:
            if delta.result:
                self._finished.append(delta.result.stats)
                metrics.finish(delta.result.stats)
