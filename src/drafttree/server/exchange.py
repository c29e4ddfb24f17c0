"""One request to generate, from its first byte to its last. It holds a slot for no longer than its client listens."""

import asyncio
import json
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.params import Stats
from drafttree.server.bodies import Body, parse_body
from drafttree.server.failure import Failure, log, unexpected
from drafttree.server.metrics import Metrics
from drafttree.server.replica import Service
from drafttree.server.settings import Settings

GONE = 499  # The status, in logs and metrics, of a request whose client left or stopped reading.
EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ClientGone(Exception):
    pass


@dataclass
class Front:
    service: Service
    settings: Settings
    metrics: Metrics = field(default_factory=Metrics)
    choices: int = 0  # Accepted, and not yet sent.

    def check_model(self, name: str | None) -> None:
        if name and name not in self.settings.names:
            message = f"The model {name!r:.80} is not served here; ask for {self.settings.names[0]!r}."
            raise Failure(404, message, "model", "model_not_found")

    def check_room(self, choices: int) -> None:
        if self.choices + choices > MAX_RUNNING * self.service.replicas + self.settings.max_queue:
            raise Failure(429, f"The queue is full, with {self.choices} answers under way; try again shortly.")


def encode(payload: Any) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


def refusal(failure: Failure) -> Response:
    return Response(encode(failure.body), failure.status, failure.headers, "application/json")


class Exchange(Response):
    def __init__(self, front: Front, kind: type[Body]) -> None:
        super().__init__()
        self._front, self._kind = front, kind
        self._arrived = time.perf_counter()
        self._streaming = False
        self._finished: list[Stats] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                await asyncio.wait_for(send(message), self._front.settings.stall_seconds)
            except (asyncio.TimeoutError, OSError):
                raise ClientGone from None

        try:
            status = await self._respond(scope, receive, send_in_time)
        except ClientGone:
            status = GONE
        self._front.metrics.requests.labels(status).inc()
        read = sum(stats.prompt_tokens for stats in self._finished)
        written = sum(stats.decode_tokens + 1 for stats in self._finished)
        seconds = time.perf_counter() - self._arrived
        log.info("%s %d, %d tokens in, %d out, %.2f s", scope["path"], status, read, written, seconds)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            body = parse_body(self._kind, await self._read(scope, receive))
            self._front.check_model(body.model)
            self._front.check_room(body.choices)
            await self._answer_while_connected(body, scope, receive, send)
            return 200
        except ClientGone:
            raise
        except asyncio.CancelledError:  # The time to drain is over.
            failure = Failure(503, "The server is shutting down; send the request again.")
        except Exception as error:
            failure = error if isinstance(error, Failure) else unexpected(error)
        if self._streaming:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % encode(failure.body)})
        else:
            await refusal(failure)(scope, receive, send)
        return failure.status

    async def _read(self, scope: Scope, receive: Receive) -> bytes:
        settings, data = self._front.settings, bytearray()
        announced, more = int(Headers(scope=scope).get("content-length", 0)), True
        while max(announced, len(data)) <= settings.max_body_bytes:
            if not more:
                return bytes(data)
            try:
                message = await asyncio.wait_for(
                    receive(), self._arrived + settings.stall_seconds - time.perf_counter()
                )
            except asyncio.TimeoutError:
                raise Failure(
                    408, f"The body took over {settings.stall_seconds:g} s to arrive; send it again."
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientGone
            data += message.get("body", b"")
            more = message.get("more_body", False)
        raise Failure(413, f"The body has more than {settings.max_body_bytes} bytes; send a shorter one.")

    async def _answer_while_connected(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        async def leave() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._front.choices += body.choices
        tasks = asyncio.ensure_future(self._answer(body, send)), asyncio.ensure_future(leave())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not tasks[0].done():
                raise ClientGone
            last = tasks[0].result()
        finally:
            self._front.choices -= body.choices
            for task in tasks:
                task.cancel()
        self._front.metrics.latency.observe(time.perf_counter() - self._arrived)
        if self._streaming:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        else:
            await Response(last, media_type="application/json")(scope, receive, send)

    async def _answer(self, body: Body, send: Send) -> bytes:
        """Streams, or returns the whole answer."""
        metrics, count, whole = self._front.metrics, 0, b""
        async with aclosing(self._front.service.answer(body, self._front.settings.names[0])) as updates:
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
                    whole = b"".join(map(encode, update.payloads))
                elif count == 1:
                    self._streaming = True
                    await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
                else:
                    events = b"".join(b"data: %b\n\n" % encode(payload) for payload in update.payloads)
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        return whole
