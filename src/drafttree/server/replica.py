"""One `LLM` behind the front: a thread takes the engine's steps, and coroutines pass on what they produce."""

import asyncio
import dataclasses
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, Protocol

from drafttree.errors import CutShort, DrafttreeError, PromptTooLong
from drafttree.llm import LLM, runtime_of
from drafttree.params import SamplingParams
from drafttree.server.bodies import Body
from drafttree.server.failure import Failure, unexpected
from drafttree.server.job import Job, Update
from drafttree.server.settings import Defaults

# Threads that prepare requests, by kind of request. A slow kind then holds up no other.
LANES = {"plain": 4, "schema": 3, "large": 2}
FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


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
        runtime_of(llm).intake.request([0], defaults.params, defaults.speculation, None)
        llm.generate([0], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True), defaults.speculation)
        with suppress(DrafttreeError):  # Not every model has a grammar.
            runtime_of(llm).intake.prepare([0], SamplingParams(response_format={"type": "null"}), None, None)
        self._llm, self._defaults = llm, defaults
        self._lanes = {name: ThreadPoolExecutor(threads, name) for name, threads in LANES.items()}
        self._listeners: set[Callable[[], None]] = set()
        self._work, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return not self._closed

    def close(self) -> None:
        self._closed = True
        self._work.set()
        self._thread.join()
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)

    def _notify(self) -> None:
        for listener in self._listeners.copy():
            listener()

    def _run_engine(self) -> None:
        try:
            self._take_steps()
        except BaseException as error:  # Such as a panic in native code.
            unexpected(error)
        finally:
            self._closed = True
            self._notify()

    def _take_steps(self) -> None:
        while self._work.wait():
            self._work.clear()
            if self._closed:
                return
            try:
                more = runtime_of(self._llm).engine.advance()
            except Exception as error:  # The engine has failed the requests of that step, and goes on with the rest.
                unexpected(error)
                more = True
            if more:
                self._work.set()
            self._notify()

    def _check_alive(self) -> None:
        if not self.is_alive:
            raise Failure(503, "The engine has stopped; restart the server.")

    async def answer(self, body: Body, model: str) -> AsyncGenerator[Update, None]:
        loop, ready, cancel = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
        lane = self._lanes["large" if body.is_large else "schema" if body.has_schema else "plain"]
        job: Job | None = None

        def listener() -> None:
            if job and (not self.is_alive or any(request.outbox for request in job.running.copy().values())):
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(ready.set)

        async def start_more(job: Job) -> None:
            runtime_of(self._llm).engine.submit(await loop.run_in_executor(None, job.start_more))
            self._work.set()

        try:
            self._check_alive()
            job = await loop.run_in_executor(lane, Job, self._llm, self._defaults, body, model, cancel)
            self._listeners.add(listener)
            await start_more(job)
            yield Update()
            while job.running:
                self._check_alive()
                await ready.wait()
                ready.clear()
                # Logprobs take long to write, and /health must answer meanwhile.
                update = await loop.run_in_executor(None, job.collect) if job.has_logprobs else job.collect()
                if job.has_more and len(job.running) < body.slots:
                    await start_more(job)
                if update:
                    yield update
        except Exception as error:
            yield Update(failure=_as_failure(error))
        finally:
            cancel.set()
            self._listeners.discard(listener)
            if job:
                job.close()

    async def occupancy(self) -> list[Occupancy]:
        if not self.is_alive:
            return []
        engine = runtime_of(self._llm).engine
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
