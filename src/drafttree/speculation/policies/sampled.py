"""Policies that draw their trees at random, for verification by rejection.

Each decides whether a draw enters the tree before looking at it, and keeps siblings in draw order. Nothing is pruned
afterwards, and timing plays no part.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from drafttree.sampling.draws import Draw, Draws, StepRng
from drafttree.sampling.sampler import Probabilities
from drafttree.speculation.draft import Draft, Growth, Policy
from drafttree.speculation.policies.best_first import SCORE_TEMPERATURE


class Drawing:
    """Grows a draft and the record of its draws together."""

    def __init__(self, draft: Draft, draws: Draws, temperature: float) -> None:
        self.draft = draft
        self.draws = draft.draws = draws
        self.rng = draws.rng
        self._temperature = temperature

    @property
    def room(self) -> int:
        return self.draft.limits.budget + 1 - len(self.draft.tree)

    def score(self, level: Sequence[Draw]) -> Growth:
        """Has the drafter score those of these draws that can have children."""
        draft = self.draft
        if nodes := [node for node in dict.fromkeys(draw.node for draw in level) if draft.can_score(node)]:
            yield nodes
        for node in nodes:
            probs = draft.sampler.probabilities(draft.logits[node], draft.tree.paths[node], self._temperature)
            if probs.any():
                self.draws.draft_probs[node] = probs

    def parents(self, level: Sequence[Draw]) -> list[tuple[Draw, Probabilities]]:
        """Those of these draws that were scored, each with the distribution of its children."""
        known = self.draws.draft_probs
        return [(draw, known[draw.node]) for draw in level if draw.node in known]

    def add(self, parent: Draw, token: int) -> Draw:
        parent.children.append(Draw(self.draft.add(parent.node, token), token))
        return parent.children[-1]


def sampled(grow: Callable[[Drawing], Growth], replacement: bool, temperature: float | None) -> Policy:
    """A greedy request has nothing to sample, so its draws take the likeliest tokens, unless a temperature is given."""

    def policy(draft: Draft) -> Growth:
        sampler = draft.sampler
        draw_temperature = temperature or sampler.params.temperature
        rng = StepRng(sampler.ops, sampler.seed, len(sampler.tokens), greedy=not draw_temperature)
        return grow(Drawing(draft, Draws(rng, replacement), draw_temperature or SCORE_TEMPERATURE))

    return policy


def grow_chains(drawing: Drawing, width: int) -> Growth:
    """Independent chains: SpecTr, or with one chain, classic speculative sampling."""
    level = [drawing.draws.root] * width
    while level:
        yield from drawing.score(level)
        level = [drawing.add(draw, drawing.rng.pick(probs)) for draw, probs in drawing.parents(level)]


def grow_branching(drawing: Drawing, branching: Sequence[int]) -> Growth:
    """RSD-C: a fixed number of children per node, by Gumbel-Top-k."""
    level = [drawing.draws.root]
    for factor in branching:
        yield from drawing.score(level)
        parents = drawing.parents(level)
        level = [drawing.add(draw, token) for draw, probs in parents for token in drawing.rng.top(probs, factor)[0]]


def _truncated(noisy: float, largest: float, bound: float) -> float:
    """Shifts siblings' Gumbel scores so that the largest becomes `bound`: -log(e^-bound - e^-largest + e^-noisy)."""
    if noisy >= largest:
        return bound
    return bound - float(np.logaddexp(0, bound - noisy + math.log(-math.expm1(noisy - largest))))


def grow_beam(drawing: Drawing, width: int) -> Growth:
    """RSD-S: Stochastic Beam Search, which samples whole sequences without replacement."""
    beam = {drawing.draws.root: (0.0, 0.0)}  # Each draw's log-probability, and its perturbed score.
    while beam:
        yield from drawing.score(list(beam))
        candidates = []
        for draw, probs in drawing.parents(list(beam)):
            logprob, bound = beam[draw]
            tokens, noisy = drawing.rng.top(probs, width)
            for token, perturbed in zip(tokens, noisy, strict=True):
                score = _truncated(logprob + perturbed, logprob + noisy[0], bound)
                candidates.append((score, logprob + math.log(probs[token]), draw, token))
        candidates.sort(key=lambda candidate: -candidate[0])
        beam = {drawing.add(draw, token): (logprob, score) for score, logprob, draw, token in candidates[:width]}


class Slot(NamedTuple):
    """The next draw under a node. Its value estimates the chance that verification gets that far."""

    minus_value: float
    order: int
    parent: Draw


class Slots:
    """DySpec's rule: a draw takes its probability times its slot's value, and leaves the rest to its sibling."""

    def __init__(self, drawing: Drawing) -> None:
        self._drawing = drawing
        self._order = count()
        self._pending: dict[Draw, tuple[float, Iterator[int]]] = {}
        self.first = self._slot(1.0, drawing.draws.root)

    def _slot(self, value: float, parent: Draw) -> Slot:
        return Slot(-value, next(self._order), parent)

    def fill(self, slot: Slot) -> tuple[Slot, Slot] | None:
        """Draws, and returns the slots of the first child and of the next sibling. None if nothing is left to draw."""
        drawing, parent = self._drawing, slot.parent
        probs = drawing.draws.draft_probs.get(parent.node)
        if probs is None:
            return None
        if parent not in self._pending:  # Gumbel-Top-k orders all of a node's draws at once; each is seen in its turn.
            self._pending[parent] = -slot.minus_value, iter(drawing.rng.top(probs, drawing.room)[0])
        whole, tokens = self._pending[parent]
        token = next(tokens, None)
        if token is None:
            return None
        value = whole * float(probs[token])
        return self._slot(value, drawing.add(parent, token)), self._slot(-slot.minus_value - value, parent)


def grow_dyspec(drawing: Drawing) -> Growth:
    """Always fills the most valuable slot. A node is scored when its first slot comes up, so passes are serial."""
    slots = Slots(drawing)
    heap = [slots.first]
    while heap and drawing.room:
        slot = heapq.heappop(heap)
        yield from drawing.score([slot.parent])
        for new in slots.fill(slot) or ():
            heapq.heappush(heap, new)


def grow_dyspec_layers(drawing: Drawing, threshold: float) -> Growth:
    """Fills every slot worth `threshold`, a layer at a time. If the budget runs out, the most valuable go first."""
    slots = Slots(drawing)
    layer = [slots.first]
    while (heap := sorted(slot for slot in layer if -slot.minus_value >= threshold)) and drawing.room:
        yield from drawing.score([slot.parent for slot in heap])
        layer = []
        while heap and drawing.room and -heap[0].minus_value >= threshold:
            if filled := slots.fill(heapq.heappop(heap)):
                layer.append(filled[0])
                heapq.heappush(heap, filled[1])
