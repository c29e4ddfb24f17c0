"""Token Recycling: the target's own top tokens, which every pass computes anyway, serve as later guesses."""

import heapq
from collections.abc import Hashable, Iterable, Sequence

from drafttree.backends.ops import LogitParams
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.acceptance import bucket
from drafttree.speculation.draft import Guess, last_tokens

KEPT = 8
GUESSES = 4
BLEND = 0.5  # How much of a token's row its latest occurrence overwrites.

# A guess's prior is its stored probability times the trust in its table. `AcceptanceStats` soon corrects these.
PAIR_TRUST, TOKEN_TRUST, COUSIN_TRUST, RUNNER_UP_TRUST = 0.6, 0.5, 0.5, 0.3
MIN_PRIOR = 0.004
# A rejected node's weight among the cousins is the target's probability for it, plus the first of these. The second is
# the weight of "none of them".
COUSIN_FLOOR, NO_COUSIN_WEIGHT = 0.02, 0.05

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
        # Two more guesses at what follows the root, from the pass that produced it. Cousins came after the rejected
        # siblings of the root: a near miss often goes on in the same way. Runners-up nearly became the root: a word
        # that was put off often comes next.
        self._cousins: Top = {}
        self._runners_up: Top = {}

    def _guesses(self, table: Hashable, top: Top, trust: float) -> list[Guess]:
        best = list(top.items())[:GUESSES]
        return [Guess(token, trust * p, self.name, (table, bucket(p))) for token, p in best if trust * p > MIN_PRIOR]

    def guess(self, text: Sequence[int], path: tuple[int, ...]) -> list[Guess]:
        tail = last_tokens(text, path, 2)
        after_pair = self._successors.get((tail[0], tail[1]), {}) if len(tail) > 1 else {}
        after_token = self._successors.get(tail[-1], {})
        guesses = self._guesses("pair", after_pair, PAIR_TRUST)
        guesses += self._guesses(("token", bool(after_pair)), after_token, TOKEN_TRUST)
        if not path:
            guesses += self._guesses("cousin", self._cousins, COUSIN_TRUST)
            guesses += self._guesses("runner-up", self._runners_up, RUNNER_UP_TRUST)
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
        weights = [COUSIN_FLOOR + last.get(tree.tokens[node], 0.0) for node in wrong]
        self._cousins = _mixed(
            (weight / (NO_COUSIN_WEIGHT + sum(weights)), tops[node])
            for weight, node in zip(weights, wrong, strict=True)
        )
        self._runners_up = {token: p for token, p in last.items() if token != tokens[-1]}
