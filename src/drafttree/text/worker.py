"""Worker processes for jobs whose cost cannot be told from their input: chat templates and JSON schemas.

A thread cannot be stopped, and one call into C may take any time or memory. A process can be limited and killed.
Workers start on demand, take one job at a time, and end with their parent.
"""

import atexit
import importlib
import marshal
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from drafttree.errors import Cancelled, DrafttreeError

MAX_JOB_BYTES = 400 << 20  # The address space that a job may take, beyond what an idle worker has.
IDLE_WORKERS = 4
POLL_SECONDS = 0.02

# The worker finds its modules where this process does, whatever its flags and its directory.
_START = "import sys; sys.path[:] = sys.argv[1:]; from drafttree.text.worker import serve; serve()"

Result = TypeVar("Result")


class OverLimit(Exception):
    """A job ran out of time or memory. The message says which."""


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},  # An arena for each thread would use up the address space.
            start_new_session=True,  # Ctrl-C is for the parent.
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: bytes, seconds: float, cancel: threading.Event | None) -> Any:
        jobs, results = self._process.stdin, self._process.stdout
        assert jobs and results
        poller = select.poll()
        poller.register(results, select.POLLIN)
        try:
            pickle.dump(job, jobs)
            jobs.flush()
            while not poller.poll(1000 * POLL_SECONDS):
                Cancelled.check(cancel)
            return pickle.load(results)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
        if status == -signal.SIGPROF:
            raise OverLimit(f"takes over {seconds:.1f} s")
        if status < 0:  # Native code aborts when it is refused memory.
            raise OverLimit(f"needs over {MAX_JOB_BYTES >> 20} MiB")
        raise DrafttreeError(f"A worker process ended with status {status}; see that {sys.executable} runs drafttree.")

    def kill(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # Closes the pipes, and waits.
            pass


_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _stop_workers() -> None:
    while _idle:
        _idle.pop().kill()


def _take_worker() -> _Worker:
    with suppress(IndexError):
        while not (worker := _idle.pop()).is_alive:
            worker.kill()
        return worker
    return _Worker()


def run_limited(
    function: Callable[..., Result], arguments: tuple[Any, ...], seconds: float, cancel: threading.Event | None = None
) -> Result:
    """Calls a module's function in a worker, for at most `seconds` of processor time, or until `cancel` is set.

    The arguments are plain data: dicts, lists, tuples, strings and numbers.
    """
    Cancelled.check(cancel)
    job = marshal.dumps((function.__module__, function.__name__, arguments, seconds))
    worker = _take_worker()
    try:
        result: Result | Exception = worker.run(job, seconds, cancel)
    except BaseException:
        worker.kill()
        raise
    if len(_idle) < IDLE_WORKERS:
        _idle.append(worker)
    else:
        worker.kill()
    if isinstance(result, MemoryError):
        raise OverLimit(f"needs over {MAX_JOB_BYTES >> 20} MiB")
    if isinstance(result, Exception):
        raise result
    return result


def _lower_limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or value < soft:
        resource.setrlimit(kind, (value, hard))


def serve() -> None:
    """The worker's main loop. The timer's signal kills the process, even in the middle of native code."""
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + MAX_JOB_BYTES)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while True:
        try:
            module, name, arguments, seconds = marshal.loads(pickle.load(sys.stdin.buffer))
        except EOFError:  # The parent has ended.
            return
        function = getattr(importlib.import_module(module), name)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
