"""The cost of one target pass by its number of rows, beside the machine's limits of memory and arithmetic."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from drafttree.backends.native import NativeOps
from drafttree.bench import report_header
from drafttree.llm import LLM
from drafttree.models.base import Feed, Model, chain

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
SWEEPS = 7
BANDWIDTH_BYTES = 1 << 30  # Well past any cache.


def _time_pass(model: Model, rows: int) -> float:
    state = model.open()
    start = time.perf_counter()
    (scores,) = model.forward([Feed(state, [0] * rows, chain(rows), rows)])
    model.ops.to_numpy(model.ops.take(scores[0].logits, [0]))  # Waits for a GPU.
    seconds = time.perf_counter() - start
    model.free(state)
    return seconds


def time_passes(llm: LLM, advance: Callable[[], None]) -> dict[str, Any]:
    model, header = llm._engine.target, report_header(llm, "kernels")
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    bandwidths, rates = [], []
    for _ in range(SWEEPS):
        if isinstance(model.ops, NativeOps):
            bandwidths.append(model.ops.read_bandwidth(min(BANDWIDTH_BYTES, max(1 << 20, model.ops.free_bytes() // 2))))
            rates.append(model.ops.multiply_rate(model.head))
        for rows, seconds in times.items():
            seconds.append(_time_pass(model, rows))
        advance()
    medians = {rows: statistics.median(seconds) for rows, seconds in times.items()}
    bandwidth, rate = (statistics.median(values) if values else None for values in (bandwidths, rates))

    def limit(rows: int) -> float | None:
        return max(model.pass_bytes / bandwidth, rows * model.pass_weights / rate) if bandwidth and rate else None

    return {
        **header,
        "weight_bytes": model.pass_bytes,
        "read_bytes_per_second": bandwidth,
        "multiply_adds_per_second": rate,
        "passes": [
            {"rows": rows, "seconds": seconds, "limit_seconds": limit(rows)} for rows, seconds in medians.items()
        ],
    }
