"""`drafttree serve`."""

import dataclasses
import ipaddress
import logging
import re
import signal
import sys
import warnings
from concurrent.futures import wait
from contextlib import ExitStack, closing
from pathlib import PurePath
from typing import Annotated, Any

from typer import Context, Option

from drafttree.cli.flags import parse_size
from drafttree.cli.options import (
    Load,
    NamedModel,
    Replicas,
    model_flags,
    replica_flags,
    sampling_flags,
    speculation_flags,
    template_flags,
    with_groups,
)
from drafttree.cli.output import note
from drafttree.errors import DrafttreeError, require_extra
from drafttree.params import SamplingParams, Speculation
from drafttree.server.settings import Defaults, Settings

# A step takes the GIL back after every kernel. With Python's 5 ms, one busy thread would stretch it to seconds.
SWITCH_SECONDS = 50e-6
SIGNAL_SECONDS = 0.2  # A signal that another thread receives does not wake the main one, which must handle it.


def _origins(flags: list[str]) -> list[str]:
    origins = [origin.strip().rstrip("/").lower() for flag in flags for origin in flag.split(",")]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise DrafttreeError(
                f"--cors-origins has {origin!r}; give an origin such as http://localhost:3000, or '*'."
            )
    return origins


@with_groups(
    load=model_flags,
    params=sampling_flags,
    speculation=speculation_flags,
    template=template_flags,
    ray=replica_flags,
)
def serve(
    context: Context,
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    ray: Replicas | None,
    named_model: NamedModel = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="DRAFTTREE_API_KEY", metavar="KEY", help="Needed for all but /health and the page.")
    ] = None,
    model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="What clients call the model. May be repeated.")
    ] = None,
    cors_origins: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN", help="Web pages that may use the server, such as http://localhost:3000. May be repeated."
        ),
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, metavar="N", help="Answers that may wait; more get 429.")
    ] = Settings.max_queue,
    max_body_bytes: Annotated[
        int, Option(parser=parse_size, metavar="SIZE", help="Larger requests get 413.")
    ] = Settings.max_body_bytes,
    stall_seconds: Annotated[
        float, Option(min=0.1, metavar="X", help="A client is dropped after sending or blocking for this long.")
    ] = Settings.stall_seconds,
    drain_seconds: Annotated[
        float, Option(min=0.1, metavar="X", help="After SIGTERM, how long answers may go on.")
    ] = Settings.drain_seconds,
) -> None:
    """Serve OpenAI's and Anthropic's APIs.

    Sampling flags set the defaults of requests. Each flag may also be set by an environment variable: --max-context by
    DRAFTTREE_MAX_CONTEXT, and so on.
    """
    require_extra("drafttree serve", "serve")
    if api_key is not None and not api_key.strip():
        raise DrafttreeError("--api-key is empty; give a key, or leave the flag out.")
    load = dataclasses.replace(load.with_model(context, named_model), is_logged=True)
    model = load.flags["model"]
    settings = Settings(
        names=model_name or [model, PurePath(model).name],
        api_key=api_key and api_key.strip(),
        host=host,
        cors_origins=_origins(cors_origins or []),
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        stall_seconds=stall_seconds,
        drain_seconds=drain_seconds,
    )
    defaults = Defaults(params, speculation, template)

    from drafttree.server.failure import log
    from drafttree.server.listen import Server, bind, url_of
    from drafttree.server.replica import Replica
    from drafttree.server.service import Service

    with ExitStack() as stack:
        listener = stack.enter_context(bind(host, port))
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            warnings.warn(f"Anyone who can reach {host} may use this server; set --api-key.", stacklevel=1)
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        server = Server(settings)
        stopped = stack.enter_context(server.running(listener))

        service: Service
        if ray:
            from drafttree.cluster import connect

            workers = stack.enter_context(connect(ray.address, ray.number, load, load.flags["threads"]))
            from drafttree.server.ray_serve import deployed

            service = stack.enter_context(deployed(workers, defaults, settings, f"drafttree-{port}"))
        else:
            service = stack.enter_context(closing(Replica(load(), defaults)))

        sys.setswitchinterval(SWITCH_SECONDS)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        server.open(service)
        note(f"Serving {settings.names[0]} at {url_of(listener)}")
        note(f"To chat in a browser, open {url_of(listener).removesuffix('v1')}")
        while not stopped.done():
            wait([stopped], SIGNAL_SECONDS)
        stopped.result()
