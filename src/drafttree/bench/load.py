"""Latency and throughput under load, over HTTP. Every contender gets the same requests at the same times."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from drafttree.bench import report_header
from drafttree.bench.methods import warm_servers
from drafttree.bench.prompts import encode, generate
from drafttree.bench.remote import Server
from drafttree.formats.prompts import Entry
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import in_turn
from drafttree.params import SamplingParams, Speculation
from drafttree.server.listen import serving_in_thread
from drafttree.server.replica import Replica
from drafttree.server.settings import Defaults, Settings

LOADS = (0.2, 0.7, 1.5, 4.0)  # The default rates, in requests per time that plain decoding takes for one.


class Levels(NamedTuple):
    rates: Sequence[float]
    clients: Sequence[int]
    requests: int  # At each level.

    @property
    def number(self) -> int:
        return len(self.rates) + len(self.clients) or len(LOADS)


class Timing(NamedTuple):
    start: float
    first_token_seconds: float
    seconds: float
    tokens: int


def arrival_gaps(count: int, seed: int) -> list[float]:
    """Exponential gaps, scaled to a mean of exactly 1, so that a short run has the rate that it claims."""
    gaps = np.random.default_rng(seed).exponential(size=count - 1)
    return [0.0, *(gaps / gaps.mean()).tolist()] if count > 1 else [0.0]


def _timed(server: Server, entry: Entry, chats: bool, params: SamplingParams) -> Timing:
    start = time.perf_counter()
    stats = server.answer(entry, chats, params).stats
    return Timing(start, stats.prefill_seconds, stats.prefill_seconds + stats.decode_seconds, stats.decode_tokens + 1)


def drive(send: Callable[[int], Timing], gaps: Sequence[float], clients: int) -> dict[str, Any]:
    """Once the server has nothing to do, the wait for the next arrival is skipped, and only added to the clock."""
    futures: list[Future[Timing]] = []
    start = due = time.perf_counter()
    skipped = 0.0
    with ThreadPoolExecutor(clients) as pool:
        for index, gap in enumerate(gaps):
            due += gap
            while (pending := [f for f in futures if not f.done()]) and (left := due - time.perf_counter()) > 0:
                wait(pending, left, FIRST_COMPLETED)
            idle = max(0.0, due - time.perf_counter())
            skipped, due = skipped + idle, due - idle
            futures.append(pool.submit(send, index))
    timings = [future.result() for future in futures]
    seconds = max(timing.start + timing.seconds for timing in timings) - start + skipped
    row = {"tokens": sum(timing.tokens for timing in timings), "seconds": seconds}
    waits = {"first_token": [t.first_token_seconds for t in timings], "latency": [t.seconds for t in timings]}
    for name, values in waits.items():
        row[f"{name}_mean"] = float(np.mean(values))
        row |= {f"{name}_p{share}": float(np.percentile(values, share)) for share in (50, 90, 99)}
    return row | {"tokens_per_second": row["tokens"] / seconds}


@contextmanager
def _own_server(llm: LLM, speculation: Speculation, template: dict[str, Any] | None, queue: int) -> Iterator[Server]:
    settings = Settings(names=["bench"], max_queue=queue, drain_seconds=0.1)
    replica = Replica(llm, Defaults(SamplingParams(), speculation, template))
    with closing(replica), serving_in_thread(replica, settings) as url:
        llm.reset()
        yield Server(url).connect()


def measure(
    llm: LLM,
    entries: list[Entry],
    template: dict[str, Any] | None,
    params: SamplingParams,
    contenders: dict[str, Speculation],
    servers: Sequence[Server],
    levels: Levels,
    advance: Callable[[], None],
) -> dict[str, Any]:
    """With a rate, requests arrive at random. With clients, each sends its next request when its last has ended."""
    encoded, filled = encode(llm, entries, template, params), runtime_of(llm).intake.defaults.fill_unset(params)
    warm_servers(llm, servers, filled)
    rates, clients, requests = levels
    if (most := max([requests, *clients])) < len(entries):
        warnings.warn(f"Only the first {most} of {len(entries)} prompts are sent; raise --requests.", stacklevel=2)
    if not rates and not clients:
        stats = generate(llm, encoded[0], params, Speculation("plain")).stats
        rates = [float(f"{load / (stats.prefill_seconds + stats.decode_seconds):.2g}") for load in LOADS]

    def run(server: Server, rate: float | None, count: int | None) -> dict[str, Any]:
        def send(index: int) -> Timing:
            seeded = dataclasses.replace(filled, seed=((params.seed or 0) + index) % 2**32)
            return _timed(server, entries[index % len(entries)], llm.has_chat_template, seeded)

        total = max(requests, count or 0)
        gaps = [gap / rate if rate else 0.0 for gap in arrival_gaps(total, abs(params.seed or 0))]
        return drive(send, gaps, count or total)

    remote = {server.url: server for server in servers}
    labels, rows = [*contenders, *remote], []
    for turn, (rate, count) in enumerate([*((rate, None) for rate in rates), *((None, count) for count in clients)]):
        measured = {}
        for label in in_turn(labels, turn):
            if label in remote:
                measured[label] = run(remote[label], rate, count)
            else:
                with _own_server(llm, contenders[label], template, max(requests, count or 0)) as seeded:
                    measured[label] = run(seeded, rate, count)
            advance()
        rows += [{"contender": label, "rate": rate, "clients": count, **measured[label]} for label in labels]
    return {**report_header(llm, "load"), "params": dataclasses.asdict(params), "requests": requests, "rows": rows}
