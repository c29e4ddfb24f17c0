"""The cost of one target pass by its number of rows, beside the machine's limits of memory and arithmetic."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

from drafttree.backends.native import NativeOps
from drafttree.bench import report_header
from drafttree.llm import LLM, runtime_of
from drafttree.models.base import Feed, Model, chain

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
TREE_LEVELS = 4  # A binary tree this deep has 15 nodes and 8 paths.
SWEEPS = 7
BANDWIDTH_BYTES = 1 << 30  # Well past any cache.


def _time_pass(model: Model, *trees: Sequence[int]) -> float:
    """Each tree, given by its parents, is a sequence of its own."""
    states = [model.open((), [0, 0]) for _ in trees]
    model.forward([Feed(state, [0, 0], chain(2), 0) for state in states])  # An encoder runs now.
    for state in states:
        model.commit(state, range(2))
    tokens = cycle(range(model.vocab_size))  # Equal ones would share their experts.
    feeds = [
        Feed(state, list(islice(tokens, len(tree))), tree, len(tree)) for state, tree in zip(states, trees, strict=True)
    ]
    start = time.perf_counter()
    model.ops.to_numpy(model.ops.take(model.forward(feeds).logits[0][0].logits, [0]))  # Waits for a GPU.
    seconds = time.perf_counter() - start
    for state in states:
        model.free(state)
    return seconds


def _time_tree(model: Model) -> dict[str, float]:
    leaves, path = 2 ** (TREE_LEVELS - 1), chain(TREE_LEVELS)
    return {
        "tree_seconds": _time_pass(model, [(node - 1) // 2 for node in range(2 * leaves - 1)]),
        "paths_together_seconds": _time_pass(model, *[path] * leaves),
        "paths_in_turn_seconds": leaves * _time_pass(model, path),
    }


def time_passes(llm: LLM, advance: Callable[[], None]) -> dict[str, Any]:
    model, header = runtime_of(llm).target, report_header(llm, "kernels")
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    read_bytes = dict.fromkeys(ROWS, float(model.pass_bytes))
    bandwidths, rates, trees = [], [], []
    for _ in range(SWEEPS):
        if isinstance(model.ops, NativeOps) and model.lm_head:
            bandwidths.append(model.ops.read_bandwidth(min(BANDWIDTH_BYTES, max(1 << 20, model.ops.free_bytes() // 2))))
            rates.append(model.ops.multiply_rate(model.lm_head.weight))
        for rows, seconds in times.items():
            seconds.append(_time_pass(model, chain(rows)))
            if sparsity := model.sparsity:
                read_bytes[rows] = model.pass_bytes + (sparsity.last_spread - 1) * sparsity.row_bytes
        trees.append(_time_tree(model) if model.verifies != "nothing" else {})
        advance()
    medians = {rows: statistics.median(seconds) for rows, seconds in times.items()}
    bandwidth, rate = (statistics.median(values) if values else None for values in (bandwidths, rates))

    layout = model.ops.weight_layout if isinstance(model.ops, NativeOps) else None

    def limit(rows: int) -> float | None:
        return max(read_bytes[rows] / bandwidth, rows * model.pass_weights / rate) if bandwidth and rate else None

    return {
        **header,
        "weight_layout": {"name": layout.name, **layout._asdict()} if layout else None,
        "weight_bytes": model.pass_bytes,
        "read_bytes_per_second": bandwidth,
        "multiply_adds_per_second": rate,
        **{key: statistics.median(tree[key] for tree in trees) for key in trees[0]},
        "passes": [
            {"rows": rows, "seconds": seconds, "limit_seconds": limit(rows)} for rows, seconds in medians.items()
        ],
    }
