"""A Ray cluster: one that the user names, or our own on this machine. Needs the `ray` extra."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from drafttree.backends.machine import usable_cores
from drafttree.errors import DrafttreeError, first_line, require_extra
from drafttree.llm import LLM

RESTARTS = 3  # How often a worker is restarted, and a job retried.
KNOCK_SECONDS = 10
LOCAL_STORE_BYTES = 256 << 20  # Only text passes through Ray's object store.

Job = TypeVar("Job")
Done = TypeVar("Done")


class Workers(NamedTuple):
    number: int
    load: Callable[[], LLM]
    resources: dict[str, Any]  # What each worker asks Ray for.


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for many minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if place.port:
        socket.create_connection((place.hostname, place.port), KNOCK_SECONDS).close()


@contextmanager
def connect(address: str | None, count: int, load: Callable[..., LLM], threads: int | None) -> Iterator[Workers]:
    """Unless `threads` is given, the workers divide the cluster's cores."""
    require_extra("--replicas", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options: dict[str, Any] = {}
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback anywhere.
        cores = max(usable_cores(), count * (threads or 1))
        options = {"num_cpus": cores, "include_dashboard": False, "object_store_memory": LOCAL_STORE_BYTES}
    import ray

    try:
        _knock(address or "")
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Its type depends on the kind of address.
        raise DrafttreeError(
            f"Cannot join Ray at {address or 'this machine'} ({first_line(error)}); check --ray-address."
        ) from error
    try:
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        sizes = [threads] if threads else range(max(nodes), 0, -1)
        size = next((size for size in sizes if sum(cores // size for cores in nodes) >= count), None)
        if size is None:
            raise DrafttreeError(
                f"{count} replicas of {threads or 1} threads do not fit on the cluster's nodes, with {nodes} cores; "
                "lower --replicas or --threads."
            )
        gpus = int(ray.cluster_resources().get("GPU", 0) >= count)
        yield Workers(count, partial(load, threads=size), {"num_cpus": size, "num_gpus": gpus})
    finally:
        ray.shutdown()


class Worker:
    def __init__(self, load: Callable[[], LLM]) -> None:
        self._load = load
        self._llm: LLM | None = None

    def run(self, work: Callable[[LLM, Job], Done], job: Job) -> Done | DrafttreeError:
        try:
            self._llm = self._llm or self._load()
            return work(self._llm, job)
        except DrafttreeError as error:
            return error


def distribute(workers: Workers, work: Callable[[LLM, Job], Done], jobs: Iterable[Job]) -> Iterator[Done]:
    """Yields each job's result once, as it comes. A worker that dies is started again, and does its job again."""
    import ray
    from ray.util import ActorPool

    actor: Any = ray.remote(max_restarts=RESTARTS, max_task_retries=RESTARTS, **workers.resources)(Worker)
    pool = ActorPool([actor.remote(workers.load) for _ in range(workers.number)])
    try:
        for done in pool.map_unordered(lambda worker, job: worker.run.remote(work, job), list(jobs)):
            if isinstance(done, DrafttreeError):
                raise done
            yield done
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise DrafttreeError(
            f"A Ray worker died more than {RESTARTS} times; see that each replica has enough memory. "
            "The results so far are written."
        ) from error
