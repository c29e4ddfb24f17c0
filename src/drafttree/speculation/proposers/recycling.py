"""Token Recycling: the target's own top tokens, which every pass computes anyway, serve as later guesses."""

import heapq
from collections.abc import Hashable, Iterable, Sequence

from drafttree.backends.ops import LogitParams
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.acceptance import bucket
from drafttree.speculation.draft import Guess

KEPT = 8
GUESSES = 4
BLEND = 0.5  # The share of a token's row that its latest occurrence overwrites.

Top = dict[int, float]  # Tokens with their probabilities, likeliest first.
Successors = dict[int | tuple[int, int], Top]  # After a token, and after a pair of tokens.


def _mixed(parts: Iterable[tuple[float, Top]]) -> Top:
    total: Top = {}
    for weight, top in parts:
        for token, probability in top.items():
            total[token] = total.get(token, 0.0) + weight * probability
    return dict(heapq.nlargest(KEPT, total.items(), key=lambda item: item[1]))


class Recycling:
    name = "recycled"

    def __init__(self, successors: Successors) -> None:
        self._successors = successors
        self._cousins: Top = {}  # After the wrong guesses at the root: a near miss often goes on in the same way.
        self._runners_up: Top = {}  # Instead of the root: a word that was put off often comes next.

    def guess(self, tail: tuple[int, ...], depth: int) -> list[Guess]:
        def offer(label: Hashable, top: Top, trust: float) -> list[Guess]:
            items = list(top.items())[:GUESSES]
            return [Guess(token, trust * p, (self.name, label, bucket(p))) for token, p in items if trust * p > 0.004]

        pair = self._successors.get((tail[-2], tail[-1])) if len(tail) > 1 else None
        single = self._successors.get(tail[-1], {})
        guesses = offer("pair", pair or {}, 0.6) + offer(("token", bool(pair)), single, 0.5)
        if depth == 0:
            guesses += offer("cousin", self._cousins, 0.5) + offer("runner-up", self._runners_up, 0.3)
        return guesses

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        """Learns from every node that the target scored, accepted or not."""
        tree, sampler, table = scored.tree, scored.sampler, self._successors
        rule = LogitParams(sampler.vocabulary, temperature=0.0)
        ranked = sampler.ops.ranks([(row, rule, 0) for row in scored.rows.values()], KEPT, 1.0)
        tops = {node: dict(zip(*ranking, strict=True)) for node, ranking in zip(scored.rows, ranked, strict=True)}
        path = tree.follow(tokens[:-1])
        before_root = sampler.tokens[max(0, len(sampler.tokens) - len(tokens) - 2)]
        for node, top in tops.items():
            token = tree.tokens[node]
            table[tree.tokens[tree.parents[node]] if node else before_root, token] = top
            table[token] = _mixed([(BLEND, top), (1 - BLEND, table[token])]) if token in table else top

        last = tops[path[-1]]
        wrong = [node for node in tree.children[path[-1]].values() if node in tops]
        weights = [0.02 + last.get(tree.tokens[node], 0.0) for node in wrong]
        self._cousins = _mixed(
            (weight / (0.05 + sum(weights)), tops[node]) for weight, node in zip(weights, wrong, strict=True)
        )
        self._runners_up = {token: p for token, p in last.items() if token != tokens[-1]}
