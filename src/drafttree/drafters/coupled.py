"""Policies that guess the target's own sample, by ranking tokens under the noise that it will use."""

from drafttree.drafters.draft import Draft, Growth
from drafttree.drafters.odds import Odds, share_kind
from drafttree.tree import ROOT

SOFTNESS = 0.6  # A draft's noisy scores at this temperature estimate its chances of acceptance.
WIDTH = 6  # The nodes expanded per pass, and the children given to each, for budgets up to 4 times this.


def grow_chain(draft: Draft) -> Growth:
    node = ROOT
    while draft.can_expand(node) and len(draft.tree) <= draft.budget:
        (row,) = yield [node]
        tokens, _ = draft.sampler.rank(row, draft.tree.paths[node], 1)
        if not tokens:
            return
        node = draft.add(node, tokens[0])


def grow_best_first(draft: Draft, odds: Odds | None = None) -> Growth:
    """Expands the likeliest open nodes in each pass. With `odds`, it makes only the passes that should pay."""
    width = WIDTH if odds else max(WIDTH, draft.budget // 4)
    while draft.passes < draft.depth:
        best = draft.best()
        nodes = [node for node in (ROOT, *best[: draft.budget - 1]) if draft.can_expand(node)][:width]
        if odds and nodes:
            nodes = _worth_expanding(draft, odds, nodes, best) or [ROOT] * (not draft.passes and odds.probe_due())
        if not nodes:
            return
        rows = yield nodes
        for node, row in zip(nodes, rows, strict=True):
            for token, share in zip(*draft.sampler.rank(row, draft.tree.paths[node], width, SOFTNESS), strict=True):
                kind = share_kind(share)
                child = draft.add(node, token, odds.rate(kind, share) if odds else share)
                draft.evidence[child] = kind, share


def _worth_expanding(draft: Draft, odds: Odds, nodes: list[int], best: list[int]) -> list[int]:
    assert draft.market
    hurdle = draft.market.hurdle([draft.chances[node] for node in best])
    gain, profits = 0.0, [0.0]
    for rows, node in enumerate(nodes, 1):
        gain += odds.gain(draft.chances[node], hurdle)
        profits.append(gain - draft.market.pass_price(rows))
    return nodes[: profits.index(max(profits))]
