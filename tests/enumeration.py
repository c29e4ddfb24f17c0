"""Exact output distributions on three-token models, by replaying a step for every outcome of its random choices."""

import itertools
from collections import Counter, defaultdict
from functools import cache
from types import SimpleNamespace

import numpy as np

from drafttree.sampling.draws import Draws
from drafttree.sampling.verify import ScoredTree, without
from drafttree.speculation.draft import Draft, DraftLimits
from drafttree.speculation.policies.sampled import Drawing

TOKENS = 3


class Toy:
    """A target and a drafter, with other distributions after every prefix. It stands in for a request's sampler."""

    ops = SimpleNamespace(remote=False)

    def __init__(self, kind, seed=0, end_tokens=()):
        self.tokens, self.end_tokens, self.rng = [0], end_tokens, None

        @cache
        def pair(path):
            random = np.random.default_rng([seed, len(path), *path])
            target, draft = random.dirichlet(np.ones(TOKENS), 2)
            first, second = random.integers(TOKENS, size=2)
            if kind == "zeros":
                target, draft = without(target, first), without(draft, second)
            if kind == "disjoint":
                target, draft = np.eye(TOKENS)[first], without(draft, first)
            return {"target": target, "draft": target if kind == "equal" else draft}

        self._pair = pair
        self.chance = cache(self._chance)

    def probabilities(self, row, path, temperature=None):
        return self._pair(tuple(path))[row]

    def sample(self, row, path):
        return self.rng.pick(self.probabilities(row, path))

    def _chance(self, model, text, start=0):
        return np.prod([self.probabilities(model, text[:i])[text[i]] for i in range(start, len(text))])


class ReplayedDice:
    def __init__(self, script):
        self.script, self.made, self.weight, self.untried = script, [], 1.0, []

    def pick(self, weights):
        weights = np.asarray(weights).tolist()
        if len(self.made) < len(self.script):
            choice = self.script[len(self.made)]
        else:
            choice, *others = (option for option, weight in enumerate(weights) if weight > 0)
            self.untried += [[*self.made, option] for option in others]
        self.made.append(choice)
        self.weight *= weights[choice] / sum(weights)
        return choice

    def flip(self, chance):
        return self.pick([1 - min(1.0, chance), min(1.0, chance)]) == 1

    def top(self, weights, count):
        tokens = []
        while len(tokens) < count and weights.any():
            tokens.append(self.pick(weights))
            weights = without(weights, tokens[-1])
        return tokens, None


def outcomes(function):
    """Every result of function(dice), with its probability."""
    scripts = [[]]
    while scripts:
        rng = ReplayedDice(scripts.pop())
        yield function(rng), rng.weight
        scripts += rng.untried


def grow(toy, policy, rng, budget, depth, replacement=False):
    draft = Draft(toy, DraftLimits(budget, depth, max_scored_depth=depth))
    for nodes in policy(Drawing(draft, Draws(rng, replacement), 1.0)):
        draft.logits.update(dict.fromkeys(nodes, "draft"))
        draft.passes += 1
    return draft


def shape(draw):
    return tuple((child.token, shape(child)) for child in draw.children)


def trees(toy, policy, budget, depth, replacement=False):
    """Each distinct tree, with its probability."""
    found = {}
    for draft, weight in outcomes(lambda rng: grow(toy, policy, rng, budget, depth, replacement)):
        assert len(draft.tree) <= budget + 1
        found.setdefault(shape(draft.draws.root), SimpleNamespace(draft=draft, weight=0.0)).weight += weight
    return found


def beam_by_definition(drawing, width):
    """RSD-S's tree: draw whole sequences without replacement, and keep the first `width` prefixes of each length.

    A prefix counts only if its parent was kept and is no end token, so an ended sequence gives up its place.
    """
    draft, toy = drawing.draft, drawing.draft.sampler
    texts = list(itertools.product(range(TOKENS), repeat=draft.limits.depth))
    weights = np.array([toy.chance("draft", text) for text in texts])
    draws = {(): drawing.draws.root}
    kept = Counter()  # The prefixes of each length.

    def next_prefix(text):
        """The prefix that this sequence would add to the tree next, or None."""
        for length, token in enumerate(text, 1):
            if text[:length] not in draws:
                return text[:length] if kept[length] < width else None
            if token in toy.end_tokens:
                break
        return None

    while weights.any():
        text = texts[drawing.rng.pick(weights)]
        while prefix := next_prefix(text):
            yield from drawing.score([draws[prefix[:-1]]])
            draws[prefix] = drawing.add(draws[prefix[:-1]], prefix[-1])
            kept[len(prefix)] += 1
        # A sequence that would add nothing need not be drawn.
        weights = weights * [next_prefix(text) is not None for text in texts]


def bias(toy, found, verifier, depth):
    """The total variation between the target's texts and the step's output, continued by the target."""
    emitted = defaultdict(float)
    for tree in found.values():
        draft = tree.draft
        scored = ScoredTree(draft.tree, dict.fromkeys(range(len(draft.tree)), "target"), toy)

        def verify(rng, draft=draft, scored=scored):
            toy.rng = draft.draws.rng = rng
            return tuple(verifier(scored, draft.draws))

        for tokens, weight in outcomes(verify):
            emitted[tokens] += tree.weight * weight
    distance = 0.0
    for text in itertools.product(range(TOKENS), repeat=depth + 1):
        ours = sum(emitted[text[:n]] * toy.chance("target", text, n) for n in range(1, depth + 2))
        distance += abs(ours - toy.chance("target", text)) / 2
    return distance
