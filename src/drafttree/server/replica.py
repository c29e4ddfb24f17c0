"""One `LLM` behind the front: a thread takes the engine's steps, and coroutines pass on what they produce."""

import asyncio
import dataclasses
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from drafttree.engine.request import Request
from drafttree.errors import CutShort, DrafttreeError, PromptTooLong
from drafttree.llm import LLM
from drafttree.params import SamplingParams, Stats
from drafttree.server.answers import Json, begin_answer
from drafttree.server.bodies import Body
from drafttree.server.failure import Failure, unexpected
from drafttree.server.settings import Defaults

FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


class Update(NamedTuple):
    """The first one is empty, and says that the request was accepted. A failure is the last."""

    payloads: Sequence[Json] = ()
    finished: Sequence[Stats] = ()
    failure: Failure | None = None


class Occupancy(NamedTuple):
    running: int
    waiting: int
    preemptions: int
    used_pages: int
    idle_pages: int
    most_pages: int


class Service(Protocol):
    """What the front needs: one replica, or several."""

    @property
    def replicas(self) -> int: ...

    def answer(self, body: Body, model: str) -> AsyncGenerator[Update, None]:
        """Closing it cancels the request."""

    async def occupancy(self) -> list[Occupancy]: ...


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if not isinstance(error, DrafttreeError):
        return unexpected(error)
    message = str(error)[:1000]
    if isinstance(error, PromptTooLong):
        return Failure(400, message, code="context_length_exceeded")
    param = next((name for name in FIELDS if message.startswith(name)), None)
    return Failure(500 if isinstance(error, CutShort) else 400, message, param)


class Replica:
    replicas = 1

    def __init__(self, llm: LLM, defaults: Defaults) -> None:
        """Also answers once, so that bad defaults are refused now and the first client pays for no set-up."""
        llm._intake.request([0], defaults.params, defaults.speculation, None)
        llm.generate([0], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True), defaults.speculation)
        self._llm, self._defaults = llm, defaults
        self._compilers = ThreadPoolExecutor(2)  # A slow schema then holds up no request without one.
        self._listeners: set[Callable[[], None]] = set()
        self._work, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._take_steps, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._work.set()
        self._thread.join()
        self._compilers.shutdown(cancel_futures=True)

    def _take_steps(self) -> None:
        while self._work.wait():
            self._work.clear()
            if self._closed:
                return
            try:
                more = self._llm._engine.advance()
            except Exception as error:  # The engine has failed the requests of that step, and goes on with the rest.
                unexpected(error)
                more = True
            if more:
                self._work.set()
            for listener in self._listeners.copy():
                listener()

    def _requests(self, body: Body) -> list[Request]:
        params, options = body.params(self._defaults.params), {**(self._defaults.template or {})}
        options |= body.template_options()
        requests = []
        for prompt in body.prompts():
            for choice in range(body.n or 1):
                own = params
                if choice and params.seed is not None:
                    own = dataclasses.replace(params, seed=(params.seed + choice) % 2**64)
                requests.append(self._llm._intake.request(prompt, own, self._defaults.speculation, options))
                requests[-1].reuses = body.cache_prompt is not False
        return requests

    async def answer(self, body: Body, model: str) -> AsyncGenerator[Update, None]:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        requests: list[Request] = []

        def listener() -> None:
            if any(request.outbox for request in requests) and not loop.is_closed():
                loop.call_soon_threadsafe(ready.set)

        try:
            pool = self._compilers if body.has_schema else None
            requests = await loop.run_in_executor(pool, self._requests, body)
            answer, unfinished = begin_answer(body, requests, self._llm._tokenizer, model), len(requests)
            self._listeners.add(listener)
            self._llm._engine.submit(requests)
            self._work.set()
            yield Update()
            while unfinished:
                await ready.wait()
                ready.clear()
                payloads, finished, fresh = [], [], False
                for index, request in enumerate(requests):
                    while request.outbox:
                        chunk, fresh = request.outbox.popleft(), True
                        if isinstance(chunk, DrafttreeError):
                            raise chunk
                        payloads += answer.add(index, chunk)
                        finished += [chunk.result.stats] if chunk.result else []
                unfinished -= len(finished)
                if fresh:
                    yield Update(payloads, finished)
        except Exception as error:
            yield Update(failure=_as_failure(error))
        finally:
            self._listeners.discard(listener)
            for request in requests:
                request.closed = True

    async def occupancy(self) -> list[Occupancy]:
        engine = self._llm._engine
        scheduler, caches = engine.scheduler, [model.cache for model in engine.models]
        return [
            Occupancy(
                len(scheduler.running),
                len(scheduler.waiting),
                scheduler.preemptions,
                sum(cache.pages_in_use for cache in caches),
                sum(cache.idle_pages for cache in caches),
                scheduler.pages * len(caches),
            )
        ]
