"""The rules that decide which guesses to keep. Each returns the accepted tokens, then one of the target's own.

`match` is exact for any tree. The others divide by the drafter's probabilities, so they are exact only if each child
was really drawn from them, siblings are in draw order, and no draw was dropped for what it turned out to be.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from drafttree.backends.ops import Row
from drafttree.sampling.draws import Draw, Draws
from drafttree.sampling.sampler import Probabilities, Sampler
from drafttree.tree import ROOT, Tree

BISECTIONS = 16  # For K-SEQ's rho. Any upper bound is exact; a tighter one only accepts more.


@dataclass
class ScoredTree:
    """A tree, with the target's logits for the nodes that it scored."""

    tree: Tree
    rows: Mapping[int, Row]
    sampler: Sampler
    samples: dict[int, int] = field(default_factory=dict)  # Those that `sample_ahead` has drawn.

    def sample(self, node: int) -> int:
        if node in self.samples:
            return self.samples[node]
        return self.sampler.sample(self.rows[node], self.tree.paths[node])

    def target_probs(self, node: int) -> Probabilities:
        probs = self.sampler.probabilities(self.rows[node], self.tree.paths[node])
        if not probs.any():
            self.sample(node)  # Says why no token is possible.
        return probs


Verifier = Callable[[ScoredTree, Draws], list[int]]


def sample_ahead(trees: Sequence[ScoredTree]) -> None:
    """Samples at every node of a step's trees, which costs a GPU less than a wait for each token.

    A grammar's masks cost more than the waits, so its trees are left out.
    """
    nodes = [(scored, node) for scored in trees if not scored.sampler.constraint for node in scored.rows]
    if nodes:
        asked = [scored.sampler.question(scored.rows[node], scored.tree.paths[node]) for scored, node in nodes]
        for (scored, node), (best, _) in zip(nodes, trees[0].sampler.ops.ranks(asked, 1), strict=True):
            if best:
                scored.samples[node] = best[0]


def match(scored: ScoredTree) -> list[int]:
    """Samples as plain decoding would, and goes on for as long as the sample was guessed."""
    tokens, node = [], ROOT
    while node in scored.rows:
        tokens.append(scored.sample(node))
        node = scored.tree.children[node].get(tokens[-1], -1)
    return tokens


def _normalized(weights: Probabilities, otherwise: Probabilities) -> Probabilities:
    """Nothing is left only where rounding caused a rejection, or after the last possible draw."""
    total = weights.sum()
    return weights / total if total > 0 else otherwise


def without(probs: Probabilities, token: int) -> Probabilities:
    rest = probs.copy()
    rest[token] = 0
    return _normalized(rest, rest)


def _ratio(target_probs: Probabilities, draft_probs: Probabilities, token: int) -> float:
    return float(target_probs[token]) / float(draft_probs[token])


def _descend(
    scored: ScoredTree,
    draws: Draws,
    choose: Callable[[Draws, list[int], Probabilities, Probabilities], tuple[int, bool]],
) -> list[int]:
    """Applies a rule for one node at each depth, to the candidates of all draws that still agree with the output."""
    tokens: list[int] = []
    agreeing = [draws.root]
    while True:
        node, candidates = agreeing[0].node, [child for draw in agreeing for child in draw.children]
        target_probs = scored.target_probs(node)
        if not candidates:
            return [*tokens, draws.rng.pick(target_probs)]
        token, accepted = choose(draws, [draw.token for draw in candidates], target_probs, draws.draft_probs[node])
        tokens.append(token)
        if not accepted:
            return tokens
        agreeing = [draw for draw in candidates if draw.token == token]


def _reject_in_turn(
    draws: Draws, candidates: list[int], residual: Probabilities, draft_probs: Probabilities
) -> tuple[int, bool]:
    for token in candidates:
        if draws.rng.flip(_ratio(residual, draft_probs, token)):
            return token, True
        residual = _normalized(np.maximum(residual - draft_probs, 0), residual)
        if not draws.replacement:
            draft_probs = without(draft_probs, token)
    return draws.rng.pick(residual), False


def _k_sequential(
    draws: Draws, candidates: list[int], target_probs: Probabilities, draft_probs: Probabilities
) -> tuple[int, bool]:
    def rounds(rho: float) -> float:
        """The expected number of candidates tried: A / beta in the paper."""
        beta = float(np.minimum(draft_probs, target_probs / rho).sum())
        return sum((1 - beta) ** tried for tried in range(len(candidates)))

    low, rho = 1.0, float(len(candidates))
    for _ in range(BISECTIONS if rho > low else 0):
        middle = (low + rho) / 2
        low, rho = (middle, rho) if rounds(middle) > middle else (low, middle)
    for token in candidates:
        if draws.rng.flip(_ratio(target_probs, draft_probs, token) / rho):
            return token, True
    residual = np.maximum(target_probs - np.minimum(draft_probs, target_probs / rho) * rounds(rho), 0)
    return draws.rng.pick(_normalized(residual, target_probs)), False


def rrs(scored: ScoredTree, draws: Draws) -> list[int]:
    """Recursive rejection sampling. On a chain it is classic speculative sampling."""
    return _descend(scored, draws, _reject_in_turn)


def kseq(scored: ScoredTree, draws: Draws) -> list[int]:
    """SpecTr's k-sequential selection, for independent chains."""
    return _descend(scored, draws, _k_sequential)


def traversal(scored: ScoredTree, draws: Draws) -> list[int]:
    """Judges whole paths, descendants first, so that a token the target likes can make up for an earlier one."""

    def visit(draw: Draw, weight: float) -> list[int] | None:
        residual = scored.target_probs(draw.node)
        draft_probs = draws.draft_probs.get(draw.node, residual)
        for child in draw.children:
            child_weight = min(1.0, weight * _ratio(residual, draft_probs, child.token))
            if child_weight > 0 and (tokens := visit(child, child_weight)):
                return [child.token, *tokens]
            excess = np.maximum(weight * residual - draft_probs, 0)
            mass = float(excess.sum())
            weight, residual = 1.0 if weight == 1 else mass / (mass + 1 - weight), _normalized(excess, residual)
            if not draws.replacement:
                draft_probs = without(draft_probs, child.token)
        return [draws.rng.pick(residual)] if draws.rng.flip(weight) else None

    tokens = visit(draws.root, 1.0)
    assert tokens, "the root's weight stays 1"
    return tokens
