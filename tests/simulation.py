"""The real engine and controller on tiny models, under a clock that only made-up pass costs advance."""

import time
from typing import NamedTuple

import numpy as np
from driving import make_request, step, submit
from tiny import random_tokens

from drafttree import SamplingParams, Speculation
from drafttree.bench.load import arrival_gaps

FIXED = {"plain": Speculation("plain")} | {f"tree:{budget}": Speculation("tree", budget) for budget in (3, 7, 15)}


class Machine(NamedTuple):
    """A pass reads the weights in 1, and multiplies `free_rows` in that time. The longer of the two shows most."""

    free_rows: float
    drafter_share: float

    def seconds(self, rows):
        return (1 + (rows / self.free_rows) ** 3) ** (1 / 3)


MACHINES = {"narrow": Machine(5, 0.05), "wide": Machine(20, 0.04)}


class Clock:
    def __init__(self, llm, machine, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        for model, share in zip(llm._runtime.engine.networks, (1.0, machine.drafter_share), strict=True):

            def forward(feeds, taps=(), run=model.forward, share=share):
                self.now += share * machine.seconds(sum(len(feed.tokens) for feed in feeds))
                return run(feeds, taps)

            monkeypatch.setattr(model, "forward", forward)
            monkeypatch.setattr(model, "probe", lambda rows, context, share=share: share * machine.seconds(rows))
            monkeypatch.setattr(model, "pass_bytes", 10**12)


def simulate(llm, clock, speculation, rate, count, tokens=40, prompt=12):
    """Returns each request's latency and result. `rate` is in requests per `tokens` plain steps."""
    llm.reset()
    arrivals = clock.now + np.cumsum(arrival_gaps(count, 0)) * tokens / rate
    running, ended, sent = {}, {}, 0
    while len(ended) < count:
        clock.now = clock.now if running else max(clock.now, arrivals[sent])
        while sent < count and arrivals[sent] <= clock.now:
            params = SamplingParams(temperature=0.3, seed=sent, max_tokens=tokens, ignore_eos=True)
            running[sent] = submit(llm, make_request(llm, random_tokens(prompt, sent), params, speculation))
            sent += 1
        step(llm)
        for index in [index for index, chunks in running.items() if chunks and chunks[-1].result]:
            ended[index] = clock.now - arrivals[index], running.pop(index)[-1].result
    return [ended[index] for index in range(count)]
