"""The policy of `auto` on a GPU: a tree whose shape is chosen first, so that its tokens can stay on the device.

A shape names each node by its ranks: (0, 2) is the drafter's third guess after its first. The host queues one draft
pass for each depth, and the target's pass after them, with placeholders for the tokens. It never waits in between.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from drafttree.speculation.control.acceptance import RequestAcceptance, bucket
from drafttree.speculation.control.costs import StepCosts
from drafttree.speculation.draft import DRAFTER, Draft, Growth, Guess, Policy, Proposer
from drafttree.speculation.policies.fusion import Fusion
from drafttree.tree import ROOT

# What the drafter's guess of each rank claims. `AcceptanceStats` corrects it.
RANK_PRIORS = (0.7, 0.11, 0.05, 0.025, 0.016, 0.011, 0.008, 0.006)
BY_RANK = [Guess(0, prior, DRAFTER, bucket(prior)) for prior in RANK_PRIORS]
RESHAPE_EVERY = 8  # Steps.
WORTH_FOLLOWING = 0.6  # A proposer's first guess must be this likely, for its tree to be weighed against the shape.

Ranks = tuple[int, ...]


class Shape(NamedTuple):
    nodes: frozenset[Ranks] = frozenset()  # Without the root.
    profit: float = 0.0  # In tokens, after the cost of its passes.


ONE_GUESS = Shape(frozenset([(0,)]))


def _best_prefix(path_probs: Sequence[float], costs: StepCosts) -> tuple[float, int]:
    """The profit from verifying the best number of these nodes, which are the likeliest first, and that number."""
    tree_costs = costs.tree_costs(len(path_probs))
    expected = accumulate(path_probs, initial=0.0)
    return max((tokens - tree_costs[count] + tree_costs[0], count) for count, tokens in enumerate(expected))


def best_shape(rank_probs: Sequence[float], budget: int, depth: int, costs: StepCosts) -> Shape:
    """Deepens the tree of the likeliest nodes for as long as one more draft pass pays."""
    best = Shape()
    level: list[tuple[float, Ranks]] = [(1.0, ())]
    likeliest: list[tuple[float, Ranks]] = []
    for length in range(1, depth + 1):
        children = [(prob * own, (*ranks, rank)) for prob, ranks in level for rank, own in enumerate(rank_probs)]
        likeliest = sorted([*likeliest, *children], key=lambda node: -node[0])[:budget]
        level = [node for node in likeliest if len(node[1]) == length]
        gain, count = _best_prefix([prob for prob, _ in likeliest], costs)
        nodes = frozenset(ranks for _, ranks in likeliest[:count])
        scored = [len(parent) for parent in {ranks[:-1] for ranks in nodes}]  # The depth of each node with children.
        profit = gain - sum(costs.draft_pass_cost(scored.count(each)) for each in set(scored))
        if profit <= best.profit:
            break
        best = Shape(nodes, profit)
    return best


class ShapedTrees:
    """One request's policy. A step verifies either the drafter's tree or that of the proposers, whichever pays more.

    The two cannot be merged without the drafter's tokens. Where those are needed on the host anyway, as for a grammar,
    `on_host` grows the tree instead.
    """

    def __init__(self, proposers: Sequence[Proposer], acceptance: RequestAcceptance, on_host: Policy) -> None:
        self._proposers = proposers
        self._acceptance = acceptance
        self._on_host = on_host
        self._shape: Shape | None = None
        self._steps = 0

    def __call__(self, draft: Draft) -> Growth:
        stays_on_device = draft.limits.takes_placeholders and not draft.sampler.constraint
        return self._grow(draft) if stays_on_device else self._on_host(draft)

    def _grow(self, draft: Draft) -> Growth:
        assert draft.costs
        shape = self._shape or self._reshape(draft)
        proposed_profit = self._follow_proposers(draft)
        if not shape.nodes and not proposed_profit:  # The drafter does not pay. Now and then it is tried anyway.
            cost = draft.costs.draft_pass_cost(1 + draft.limits.unread_tokens)
            shape = ONE_GUESS if self._acceptance.overall.save_for_retry(cost) else shape
        if shape.nodes and shape.profit >= proposed_profit and draft.can_score(ROOT):
            yield from self._fill(draft, shape)
        self._steps += 1
        if self._steps % RESHAPE_EVERY == 0:  # Here the device has the passes to work on meanwhile.
            self._reshape(draft)

    def _reshape(self, draft: Draft) -> Shape:
        assert draft.costs
        rank_probs = [self._acceptance.accept_prob(guess) for guess in BY_RANK]
        self._shape = best_shape(rank_probs, draft.limits.budget, draft.limits.depth, draft.costs)
        return self._shape

    def _follow_proposers(self, draft: Draft) -> float:
        """Gives the tree the proposers' guesses, and returns the profit from them."""
        assert draft.costs
        fusion = Fusion(draft, self._proposers, self._acceptance)
        fusion.query_proposers(ROOT)
        if len(draft.tree) == 1:
            return 0.0
        if max(draft.path_probs[1:]) >= WORTH_FOLLOWING:
            fusion.expand_best_first()
        return _best_prefix([draft.path_probs[node] for node in draft.best()], draft.costs)[0]

    def _fill(self, draft: Draft, shape: Shape) -> Growth:
        tree = draft.tree
        rank_probs = [self._acceptance.accept_prob(guess) for guess in BY_RANK]
        parents = {ranks[:-1] for ranks in shape.nodes}
        level: dict[int, Ranks] = {ROOT: ()}
        while level:
            yield list(level)
            if ROOT in level:  # Only now is it certain that the drafter is ready.
                for token in tree.children[ROOT]:
                    draft.add(ROOT, token, 0.0)  # Prunes the proposers' branch.
            children = {}
            for node, ranks in level.items():
                tokens = draft.sampler.rank_ahead(draft.logits[node], tree.paths[node])
                draft.pending[node] = [Guess(token, *guess[1:]) for token, guess in zip(tokens, BY_RANK, strict=True)]
                for rank, token in enumerate(tokens):
                    if (*ranks, rank) in shape.nodes:
                        children[draft.add(node, token, rank_probs[rank])] = (*ranks, rank)
            level = {node: ranks for node, ranks in children.items() if ranks in parents and draft.can_score(node)}
