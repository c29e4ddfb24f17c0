"""Sampled trees: the random choices that make them, and the record that their verifiers need."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np

from drafttree.backends.ops import LogitParams, Ops, Row
from drafttree.sampling.sampler import COUPLED, Probabilities, noise_key
from drafttree.tree import ROOT


class StepRng:
    """Every random choice of one step. Each takes a noise stream of its own, so all are independent and repeatable."""

    def __init__(self, ops: Ops, seed: int, position: int, greedy: bool = False) -> None:
        """With `greedy` there is no noise, so every draw takes the likeliest."""
        self._ops = ops
        self._keys = (noise_key(seed, position, stream) for stream in count(COUPLED + 1))
        self._noise = 0.0 if greedy else 1.0

    def top(self, weights: Probabilities, count: int) -> tuple[list[int], list[float]]:
        """Gumbel-Top-k: an ordered sample without replacement, with each draw's log-weight plus noise."""
        with np.errstate(divide="ignore"):
            row = Row(self._ops.from_numpy(np.log(weights, dtype=np.float32)[None]), 0)
        return self._ops.rank(row, LogitParams(len(weights), temperature=self._noise), next(self._keys), count)

    def pick(self, weights: Probabilities) -> int:
        return self.top(weights, 1)[0][0]

    def flip(self, chance: float) -> bool:
        return (next(self._keys) >> 11) / 2**53 < chance


@dataclass(eq=False)
class Draw:
    """One draw, and those made after it, in the order drawn. Independent chains may draw one tree node many times."""

    node: int
    token: int
    children: list["Draw"] = field(default_factory=list)


@dataclass
class Draws:
    rng: StepRng
    replacement: bool  # Whether siblings were drawn independently, rather than without replacement.
    root: Draw = field(default_factory=lambda: Draw(ROOT, -1))
    draft_probs: dict[int, Probabilities] = field(default_factory=dict)  # What each node's children were drawn from.
