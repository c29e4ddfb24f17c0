"""How fast a sparse model reads its experts, and how well `auto` sizes its trees.

    python benchmarks/sparse.py FILE [--only passes|auto] [--rounds 14] [--tokens 24]

FILE comes from `benchmarks/sparse_shapes.py`, and so counts upwards. That lets a scripted drafter be right at any rate.
"""

import argparse
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from drafttree import LLM, DrafterSetup, SamplingParams, Speculation
from drafttree.llm import runtime_of
from drafttree.models.base import Feed, chain


class Scripted:
    """Right at `rate`, though it always claims 60%. Each rate has a class, since acceptance is learned by its name."""

    rate = 0.0
    budgets: Sequence[int] = ()  # The fixed chains that could be best, beside `plain`.

    def __init__(self, setup: DrafterSetup) -> None:
        pass

    def guess(self, text: Sequence[int], path: Sequence[int]) -> Mapping[int, float]:
        last = path[-1] if path else text[-1]
        return {last + (1 if random.Random(last).random() < self.rate else 2): 0.6}


class HalfRight(Scripted):
    rate = 0.5
    budgets = (1, 2)


class MostlyRight(Scripted):
    rate = 0.8
    budgets = (2, 3, 5)


def report_passes(llm: LLM, rounds: int) -> None:
    model = runtime_of(llm).target
    ops, sparsity = model.ops, model.sparsity
    samples = defaultdict(list)
    for first in range(1000, 1000 + 100 * rounds, 100):
        bandwidth = ops.read_bandwidth(1 << 29)
        for rows in range(1, 9):
            state, tokens = model.open(), range(first + 10 * rows, first + 11 * rows)
            before, start = ops.seconds()["experts"], time.perf_counter()
            model.forward([Feed(state, tokens, chain(rows), rows)])
            seconds, in_experts = time.perf_counter() - start, ops.seconds()["experts"] - before
            read_bytes = sparsity.last_spread * sparsity.row_bytes
            samples[rows].append((seconds, sparsity.last_spread, read_bytes / in_experts / bandwidth))
            model.free(state)
    for rows, own in samples.items():
        seconds, spread, share = map(statistics.median, zip(*own, strict=True))
        print(f"{rows} rows: {1000 * seconds:.0f} ms, spread {spread:.2f}, experts at {share:.0%} of the bandwidth")


def summary(ratios: Sequence[float]) -> str:
    """Their geometric mean, and its standard error."""
    error = statistics.stdev(map(math.log, ratios)) / math.sqrt(len(ratios))
    return f"{statistics.geometric_mean(ratios):.2f}x ({error:.1%})"


def report_auto(llm: LLM, rounds: int, tokens: int) -> None:
    params = SamplingParams(temperature=0, max_tokens=tokens + 1)
    for drafter in (Scripted, HalfRight, MostlyRight):
        method = f"__main__:{drafter.__name__}"
        runs = {"plain": Speculation("plain"), "auto": Speculation(method)}
        runs |= {f"chain of {budget}": Speculation(method, budget) for budget in drafter.budgets}
        speedups = defaultdict(list)
        for first in range(1000, 1000 + 100 * rounds, 100):
            names = random.sample(list(runs), len(runs))
            results = {name: llm.generate([first], params, runs[name]) for name in names}
            assert all(each.token_ids == list(range(first + 1, first + tokens + 2)) for each in results.values())
            for name in runs:
                speedups[name].append(results["plain"].stats.decode_seconds / results[name].stats.decode_seconds)
        means = ", ".join(f"{name} {summary(own)}" for name, own in speedups.items() if name != "plain")
        print(f"Right {drafter.rate:.0%} of the time, against plain: {means}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--only", choices=("passes", "auto"))
    parser.add_argument("--rounds", type=int, default=14)
    parser.add_argument("--tokens", type=int, default=24)
    given = parser.parse_args()
    with LLM(given.file, draft=None) as llm:
        if given.only != "auto":
            report_passes(llm, given.rounds)
        if given.only != "passes":
            report_auto(llm, given.rounds, given.tokens)
