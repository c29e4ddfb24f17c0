"""One `LLM` behind the front: a thread takes the engine's steps, and coroutines pass on what they produce."""

import asyncio
import dataclasses
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from drafttree.engine.loop import Occupancy, RequestGroup
from drafttree.errors import CutShort, DrafttreeError, PromptTooLong
from drafttree.llm import LLM, runtime_of
from drafttree.params import SamplingParams
from drafttree.server.failure import Failure, unexpected
from drafttree.server.job import Job
from drafttree.server.service import Spec, T, Task, Update
from drafttree.server.settings import QUIET_SECONDS, Defaults

# Threads that prepare requests, by kind of request. A slow kind then holds up no other.
LANES = {"plain": 4, "schema": 3, "large": 2}
FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if not isinstance(error, DrafttreeError):
        return unexpected(error)
    if isinstance(error, CutShort) and error.__cause__:
        unexpected(error.__cause__)  # For the log.
    message = str(error)[:1000]
    if isinstance(error, PromptTooLong):
        return Failure(400, message, code="context_length_exceeded")
    param = next((name for name in FIELDS if message.startswith(name)), None)
    return Failure(500 if isinstance(error, CutShort) else 400, message, param)


class Replica:
    replicas = 1

    def __init__(self, llm: LLM, defaults: Defaults) -> None:
        """Also answers once, so that bad defaults are refused now and the first client pays for no set-up."""
        self._runtime = runtime_of(llm)
        self._defaults = defaults
        self.max_context = llm.max_context
        intake = self._runtime.intake
        intake.request([0], defaults.params, defaults.speculation, None)
        llm.generate([0], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True), defaults.speculation)
        with suppress(DrafttreeError):  # Not every model has a grammar.
            intake.prepare([0], SamplingParams(response_format={"type": "null"}), None, None)
        self._lanes = {name: ThreadPoolExecutor(threads, name) for name, threads in LANES.items()}
        self._wakers: set[Callable[[], None]] = set()  # One for each answer under way.
        self._closed = False
        self._thread = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return not self._closed

    def close(self) -> None:
        self._closed = True
        self._runtime.loop.wake()
        self._thread.join()
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)

    def _run_engine(self) -> None:
        try:
            while not self._closed and not self._runtime.loop.is_closed:
                try:
                    self._runtime.loop.drive(until=lambda: self._closed)
                except Exception as error:  # The engine has failed that step's requests, and goes on with the rest.
                    unexpected(error)
        except BaseException as error:  # Such as a panic in native code.
            unexpected(error)
        finally:
            self._closed = True
            for wake in self._wakers.copy():
                wake()

    def _check_alive(self) -> None:
        if not self.is_alive:
            raise Failure(503, "The engine has stopped; restart the server.")

    async def generate(self, spec: Spec) -> AsyncGenerator[Update, None]:
        events = asyncio.get_running_loop()
        has_output = asyncio.Event()
        cancel = threading.Event()
        lane = self._lanes["large" if spec.is_large else "schema" if spec.has_schema else "plain"]

        def wake() -> None:
            with suppress(RuntimeError):  # The event loop has closed.
                events.call_soon_threadsafe(has_output.set)

        group = RequestGroup(self._runtime.loop, on_output=wake)
        self._wakers.add(wake)
        try:
            self._check_alive()
            job = await events.run_in_executor(lane, Job, self._runtime, self._defaults, spec, group, cancel)
            group.submit(await events.run_in_executor(None, job.make_requests))
            yield job.accepted
            while len(group):
                self._check_alive()
                heartbeat = events.call_later(QUIET_SECONDS, has_output.set)
                await has_output.wait()
                heartbeat.cancel()
                has_output.clear()
                # Logprobs take long to spell, and /health must answer meanwhile.
                deltas = await events.run_in_executor(None, job.collect) if job.has_logprobs else job.collect()
                if job.can_start:
                    group.submit(await events.run_in_executor(None, job.make_requests))
                yield deltas
        except Exception as error:
            yield _as_failure(error)
        finally:
            cancel.set()
            self._wakers.discard(wake)
            group.close()

    async def run(self, task: Task[T], is_large: bool) -> T | Failure:
        cancel = threading.Event()
        lane = self._lanes["large" if is_large else "plain"]
        try:
            self._check_alive()
            return await asyncio.get_running_loop().run_in_executor(lane, task, self._runtime, self._defaults, cancel)
        except Exception as error:
            return _as_failure(error)
        finally:
            cancel.set()

    async def occupancy(self) -> list[Occupancy]:
        return [self._runtime.loop.occupancy()] if self.is_alive else []
