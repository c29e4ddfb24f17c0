"""How fast a sparse model reads its experts, and how well `auto` sizes its trees.

    python benchmarks/sparse.py FILE [--only passes|auto] [--rounds 14] [--tokens 400]

FILE comes from `benchmarks/sparse_shapes.py`, and so counts upwards. That lets a scripted drafter be right at any rate.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from drafttree import LLM, DrafterSetup, SamplingParams, Speculation
from drafttree.engine.engine import Engine
from drafttree.engine.request import Request
from drafttree.llm import runtime_of
from drafttree.models.base import Feed, chain
from drafttree.speculation.speculator import Speculator

FIRST_TOKEN = 1000
CACHE_PAGES = 2**13
LEARNING_PART = 0.25  # Of a run. `auto` first has to learn that the drafter's claim is wrong, so the rest is given too.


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
    for first in range(FIRST_TOKEN, FIRST_TOKEN + 100 * rounds, 100):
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


class Run:
    """One request in an engine of its own, so that it neither shares passes with the others nor learns from theirs."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self.engine = engine
        self.request = request
        request.deliver_to(lambda *_: None)
        engine.scheduler.waiting.append(request)
        engine.step()  # The prompt.
        engine.step()  # The first tree, before which a new engine times its passes.
        self._progress = [(len(request.tokens), 0.0)]  # The tokens and the seconds so far, after each step.

    def step(self) -> None:
        start = time.perf_counter()
        self.engine.step()
        self._progress.append((len(self.request.tokens), self._progress[-1][1] + time.perf_counter() - start))

    def speed(self, from_token: int) -> float:
        first_tokens, first_seconds = next(each for each in self._progress if each[0] >= from_token)
        tokens, seconds = self._progress[-1]
        return (tokens - first_tokens) / (seconds - first_seconds)


def report_auto(llm: LLM, tokens: int) -> None:
    """The methods take turns step by step, and keep level in the text, so the machine's noise falls on all alike."""
    runtime, params = runtime_of(llm), SamplingParams(temperature=0, max_tokens=tokens)
    engines = [Engine(runtime.target, Speculator(runtime.target, None, ""), CACHE_PAGES, 0) for _ in range(5)]
    for drafter in (Scripted, HalfRight, MostlyRight):
        method = f"__main__:{drafter.__name__}"
        methods = {"plain": Speculation("plain"), "auto": Speculation(method)}
        methods |= {f"chain of {budget}": Speculation(method, budget) for budget in drafter.budgets}
        runs = {
            name: Run(engine, runtime.intake.request([FIRST_TOKEN], params, speculation, None))
            for (name, speculation), engine in zip(methods.items(), engines, strict=False)
        }
        while unfinished := [run for run in runs.values() if run.engine.scheduler.running]:
            min(unfinished, key=lambda run: (len(run.request.tokens), random.random())).step()
        assert all(run.request.tokens == list(range(FIRST_TOKEN, FIRST_TOKEN + tokens + 1)) for run in runs.values())
        plain = runs.pop("plain")
        for first in (0, int(LEARNING_PART * tokens)):
            speedups = ", ".join(f"{name} {run.speed(first) / plain.speed(first):.2f}x" for name, run in runs.items())
            print(f"Right {drafter.rate:.0%} of the time, from token {first}, against plain: {speedups}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--only", choices=("passes", "auto"))
    parser.add_argument("--rounds", type=int, default=14)
    parser.add_argument("--tokens", type=int, default=400)
    given = parser.parse_args()
    with LLM(given.file, draft=None) as llm:
        if given.only != "auto":
            report_passes(llm, given.rounds)
        if given.only != "passes":
            report_auto(llm, given.tokens)
