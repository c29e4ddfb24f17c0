"""The policy of `auto`: a best-first tree that gets only the draft passes that should pay.

It decides what to grow. The controller then decides how much of that to verify.
"""

from collections.abc import Sequence

from drafttree.speculation.control.acceptance import RequestAcceptance
from drafttree.speculation.control.costs import StepCosts
from drafttree.speculation.draft import Draft, Growth, Proposer
from drafttree.speculation.policies.best_first import add_top_tokens, nodes_to_score
from drafttree.speculation.policies.fusion import Fusion

# These two are estimates, and have not been tuned.
CONFIRMED_PROB = 0.9  # The probability of acceptance of a proposer's guess, once the drafter has agreed with it.
RANKING_COST = 0.1  # In draft passes: what a node's children cost when a one-shot drafter has the logits already.


def grow_auto(draft: Draft, width: int, proposers: Sequence[Proposer], acceptance: RequestAcceptance) -> Growth:
    """Starts from the proposers' guesses, which are nearly free, and then alternates draft passes with more of them.

    A pass scores proposed nodes along with their parents, so a right guess of a proposer also saves the drafter a pass.
    """
    fusion = Fusion(draft, proposers, acceptance)
    fusion.expand_best_first()
    while nodes := _worth_scoring(draft, acceptance, width):
        yield nodes
        add_top_tokens(draft, fusion, nodes, width)
        fusion.expand_best_first()


def _worth_scoring(draft: Draft, acceptance: RequestAcceptance, width: int) -> list[int]:
    """The nodes for the next draft pass: as many of the likeliest as give the most profit. None, if no pass pays."""
    assert draft.costs
    nodes = nodes_to_score(draft, width)
    profits = [0.0]  # In tokens, of a pass over the first 0, 1, 2... nodes.
    gain = 0.0
    depths = _depths_gained(draft, acceptance)
    for rows, node_gain in enumerate(_scoring_gains(draft, acceptance, nodes), 1):
        gain += node_gain * depths
        profits.append(gain - _pass_cost(draft, draft.costs, rows) - _serial_cost(draft, draft.costs, nodes[:rows]))
    count = profits.index(max(profits))

    if draft.passes:
        acceptance.is_retrying = False
    elif nodes and not count:  # The drafter would stay idle. Now and then it is tried anyway.
        if not acceptance.is_retrying:
            retry_cost = draft.costs.draft_pass_cost(1 + draft.limits.unread_tokens)
            acceptance.is_retrying = acceptance.overall.save_for_retry(retry_cost)
        count = 1 if acceptance.is_retrying else 0
    return nodes[:count]


def _depths_gained(draft: Draft, acceptance: RequestAcceptance) -> float:
    """What a pass is worth, as a multiple of the children that it adds.

    A one-shot drafter's first pass also pays for their children, and so on down, each as likely as the last.
    """
    limits = draft.limits
    if not limits.one_shot or draft.passes:
        return 1.0
    per_depth = min(1.0, acceptance.scoring_gain(1.0, draft.min_path_prob()))
    return sum(per_depth**depth for depth in range(min(limits.depth, limits.max_scored_depth)))


def _scoring_gains(draft: Draft, acceptance: RequestAcceptance, nodes: Sequence[int]) -> list[float]:
    """The tokens that scoring each of these nodes, in one pass, is expected to add.

    For a node whose parent was scored earlier, that is `scoring_gain` at its path probability, times the probability
    that its best present child is wrong: where a proposer has the right token already, the drafter adds nothing.

    A proposed node whose parent is in this same pass has two futures. If the drafter confirms it, its path probability
    rises to `if_confirmed`; if not, it falls to about 0. For these to average out to its present probability, the first
    must have the probability `path_prob / if_confirmed`.
    """
    tree = draft.tree
    min_path_prob = draft.min_path_prob()
    if_confirmed: dict[int, float] = {}
    gains = []
    for node in nodes:
        path_prob = draft.path_probs[node]
        if_confirmed[node] = max(path_prob, if_confirmed.get(tree.parents[node], 0.0) * CONFIRMED_PROB)
        gain = path_prob / if_confirmed[node] * acceptance.scoring_gain(if_confirmed[node], min_path_prob)
        already_guessed = max((draft.accept_probs[child] for child in tree.children[node].values()), default=0.0)
        gains.append(gain * (1 - already_guessed))
    return gains


def _serial_cost(draft: Draft, costs: StepCosts, nodes: Sequence[int]) -> float:
    """What a serial drafter's further runs cost, for the nodes whose parents are in the same pass."""
    if not draft.limits.is_serial:
        return 0.0
    waits: dict[int, int] = {}
    for node in nodes:
        waits[node] = waits.get(draft.tree.parents[node], -1) + 1
    return max(waits.values()) * costs.draft_pass_cost(1)


def _pass_cost(draft: Draft, costs: StepCosts, rows: int) -> float:
    if not draft.limits.one_shot:
        return costs.draft_pass_cost(rows)
    passes = RANKING_COST * rows if draft.passes else 1 + RANKING_COST * (rows - 1)
    return passes * costs.draft_pass_cost(1)
