"""Replicas on Ray Serve. The front stays in this process, so that one key, queue and set of metrics covers them all."""

import importlib
import logging
import re
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util import get_node_ip_address

from drafttree.cluster import Workers
from drafttree.engine.loop import Occupancy
from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.errors import DrafttreeError, install_hint
from drafttree.llm import LLM
from drafttree.server.failure import Failure
from drafttree.server.replica import Replica
from drafttree.server.service import Spec, T, Task, Update
from drafttree.server.settings import Defaults, Settings

PATIENCE_SECONDS = 3.0  # For a replica to say how busy it is.
REPLICA_MODULE = "ray.serve._private.replica"
LEASES = "drafttree-leases"  # A namespace of Ray's.
DIED = "The replica that had this request has died; send it again."
UNIQUE_NAME = re.compile(r"drafttree-.*-[0-9a-f]{16}")


def _replica_module() -> Any:
    """The private module of Ray that `_confine_replica_port` patches. pyproject.toml lists the versions tested."""
    try:
        module = importlib.import_module(REPLICA_MODULE)
    except ImportError:
        module = None
    if not hasattr(module, "add_port_to_grpc_server"):
        raise DrafttreeError(
            f"Ray {ray.__version__} has no {REPLICA_MODULE}.add_port_to_grpc_server, which drafttree needs to keep "
            f"the replicas' ports off public interfaces; install a supported Ray on every node with "
            f"{install_hint('ray')}."
        )
    return module


def _confine_replica_port() -> None:
    """Serve opens a port without a key on every interface of a replica's machine, and has no setting for it.

    This moves it to the node's own address, like Ray's other ports. On a local cluster, that is loopback.
    """
    module = _replica_module()
    add_port = module.add_port_to_grpc_server
    host = get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    module.add_port_to_grpc_server = lambda server, _: add_port(server, address)


class Deployed:
    """Keeps a user's error in loading for the front to report. Ray would try again, and bury it in its logs."""

    def __init__(self, load: Callable[[], LLM], defaults: Defaults) -> None:
        self._error: DrafttreeError | None = None
        try:
            _confine_replica_port()
            self._replica = Replica(load(), defaults)
        except DrafttreeError as error:
            self._error = error

    async def error(self) -> DrafttreeError | None:
        return self._error

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._error and not self._replica.is_alive:
            raise DrafttreeError("The engine has stopped.")

    async def generate(self, spec: Spec) -> AsyncGenerator[Update, None]:
        updates = self._replica.generate(spec)
        try:
            async for update in updates:
                yield update
        finally:
            await updates.aclose()

    async def run(self, task: Task[T], is_large: bool) -> T | Failure:
        return await self._replica.run(task, is_large)

    async def max_context(self) -> int:
        return self._replica.max_context

    async def occupancy(self) -> list[Occupancy]:
        return await self._replica.occupancy()


class RayService:
    def __init__(self, handle: Any, replicas: int) -> None:
        self.replicas, self._handle, self._streaming = replicas, handle, handle.options(stream=True)
        self.max_context: int = min(handle.broadcast("max_context").results())

    async def generate(self, spec: Spec) -> AsyncGenerator[Update, None]:
        updates = self._streaming.generate.remote(spec)
        try:
            async for update in updates:
                yield update
        except RayError:
            yield Failure(503, DIED)
        finally:
            updates.cancel()

    async def run(self, task: Task[T], is_large: bool) -> T | Failure:
        call = self._handle.run.remote(task, is_large)
        try:
            answer: T | Failure = await call
        except RayError:
            return Failure(503, DIED)
        finally:
            call.cancel()
        return answer

    async def occupancy(self) -> list[Occupancy]:
        try:
            call = self._handle.broadcast("occupancy")
            results = await call.results_async(timeout_s=PATIENCE_SECONDS, return_exceptions=True)
        except Exception:  # No replica is up, which Ray reports in several ways.
            return []
        return [one for result in results if isinstance(result, list) for one in result]


class Lease:
    """An idle actor with an application's name. Ray ends it with the server's process, as it does no application."""


@contextmanager
def _leased_name(prefix: str) -> Iterator[str]:
    """An application name that no other server on the cluster has, whatever its host and port."""
    name = f"{prefix}-{secrets.token_hex(8)}"
    actor: Any = ray.remote(num_cpus=0, max_restarts=-1)(Lease)
    lease = actor.options(name=name, namespace=LEASES).remote()
    try:
        yield name
    finally:
        ray.kill(lease)


def _delete_abandoned() -> None:
    """Deletes the applications of servers that were killed. Their replicas would hold their cores for ever."""
    for name in filter(UNIQUE_NAME.fullmatch, serve.status().applications):
        try:
            ray.get_actor(name, namespace=LEASES)
        except ValueError:
            serve.delete(name)


@contextmanager
def deployed(workers: Workers, defaults: Defaults, settings: Settings, name: str) -> Iterator[RayService]:
    """Runs the replicas as a Serve application of their own, whose name starts with `name`."""
    _replica_module()  # Refuses an unknown Ray before any replica opens a port.
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled", logging_config=quiet)
    _delete_abandoned()
    deployment: Any = serve.deployment(
        num_replicas=workers.number,
        max_ongoing_requests=MAX_RUNNING + settings.max_queue,
        ray_actor_options=workers.resources,
        logging_config=quiet,
        graceful_shutdown_wait_loop_s=0.1,
    )(Deployed)
    with _leased_name(name) as application:
        try:
            try:
                handle = serve.run(deployment.bind(workers.load, defaults), name=application, route_prefix=None)
            except RuntimeError as error:
                raise DrafttreeError(
                    "Ray Serve could not start the replicas; see that every node has drafttree and the model, and "
                    "read Ray's logs."
                ) from error
            for failed in filter(None, handle.broadcast("error").results()):
                raise failed
            yield RayService(handle, workers.number)
        finally:
            serve.delete(application)
