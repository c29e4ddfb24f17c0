"""Policies that guess the target's own sample, by ranking tokens under the noise that it will use.

Nothing here is drawn at random, so nodes may be pruned, reordered and fused freely, and are verified by matching.
"""

from collections.abc import Sequence

from drafttree.speculation.control.acceptance import RequestAcceptance
from drafttree.speculation.draft import Draft, Growth, Proposer
from drafttree.speculation.policies.fusion import Fusion
from drafttree.tree import ROOT

SCORE_TEMPERATURE = 0.6  # A draft's noisy scores at this temperature estimate its chances of acceptance.
PREFETCH_CHANCE = 0.12  # A second stage's guess rides along if it is this likely to be needed. A row is cheap.
PREFETCH_DEPTH = 3
RANKING = 0.1  # What it costs to give a node its children, in passes of a drafter that has the logits already.
CONFIRMED = 0.9  # The rate of a source's guess, when the drafter turns out to agree with it.


def _open_nodes(draft: Draft) -> list[int]:
    return [ROOT, *draft.best()[: draft.budget - 1]]


def _to_score(draft: Draft, width: int) -> list[int]:
    """The likeliest open nodes with a choice after them, and the forced ones that the drafter reads on its way."""
    if draft.sampler.constraint:
        for node in _open_nodes(draft):
            draft.force(node)
    nodes = [node for node in _open_nodes(draft) if draft.can_score(node)]
    choices = [index for index, node in enumerate(nodes) if not draft.forced.get(node)][:width]
    return nodes[: choices[-1] + 1] if choices else []


def _expand(draft: Draft, fusion: Fusion, nodes: Sequence[int], width: int) -> None:
    ranked = draft.sampler.ranks(
        ((draft.rows[node], draft.tree.paths[node]) for node in nodes), width, SCORE_TEMPERATURE
    )
    for node, ranking in zip(nodes, ranked, strict=True):
        fusion.add_drafted(node, *ranking)


def grow_tree(draft: Draft, width: int, second_stage: Proposer | None = None, fusion: Fusion | None = None) -> Growth:
    """Scores the likeliest open nodes in each pass. With a width of 1, the tree is a chain.

    A second stage guesses the nodes that the drafter will want next, and has them scored in the same pass. Its guesses
    are no candidates themselves: they wait, with no chance, until the drafter proposes them.
    """
    fusion = fusion or Fusion(draft, (), None)
    waiting: set[int] = set()
    while draft.passes < min(draft.depth, draft.reach):
        nodes = _to_score(draft, width)
        if not nodes:
            return
        if second_stage:
            choices = [node for node in nodes if not draft.forced.get(node)]
            top_chance = draft.path_probs[nodes[0]]
            nodes += [guess for node in choices for guess in _prefetch(draft, second_stage, node, top_chance)]
        yield nodes
        waiting.update(nodes)
        while ready := [node for node in _open_nodes(draft) if node in waiting]:
            waiting.difference_update(ready)
            _expand(draft, fusion, ready, width)


def _prefetch(draft: Draft, proposer: Proposer, node: int, top_chance: float) -> list[int]:
    nodes: list[int] = []
    chance = draft.path_probs[node] / top_chance
    while len(nodes) < PREFETCH_DEPTH and (guesses := proposer.guess(draft.tail(node), draft.tree.depth(node))):
        chance *= guesses[0].prior
        node = draft.add(node, guesses[0].token, 0.0, proposer.name)
        if chance < PREFETCH_CHANCE or not draft.can_score(node):
            break
        nodes.append(node)
    return nodes


def grow_beam(draft: Draft, width: int) -> Growth:
    """Beam search. The tree is what the last beams spell, so a prefix that they share is verified once."""
    sampler, tree, beams = draft.sampler, draft.tree, [ROOT]
    score_temperature = SCORE_TEMPERATURE if sampler.params.temperature else 1.0
    while live := [node for node in beams if draft.can_score(node)]:
        yield live
        ranked = sampler.ranks(((draft.rows[node], tree.paths[node]) for node in live), width, score_temperature)
        children = [
            draft.add(node, token, share)
            for node, ranking in zip(live, ranked, strict=True)
            for token, share in zip(*ranking, strict=True)
        ]
        ended = [node for node in beams if node not in live]
        beams = sorted([*ended, *children], key=draft.path_probs.__getitem__, reverse=True)[:width] or beams
    kept = {node for beam in beams for node in tree.follow(tree.paths[beam])}
    for node in range(1, len(tree)):
        if node not in kept and tree.parents[node] in kept:
            draft.add(tree.parents[node], tree.tokens[node], 0.0)


def grow_lookup(draft: Draft, proposers: Sequence[Proposer], odds: RequestAcceptance | None = None) -> Growth:
    Fusion(draft, proposers, odds).expand_best_first()
    yield from ()


def grow_rasd(
    draft: Draft, width: int, depth: int, proposers: Sequence[Proposer], prune: int, retrieved: int
) -> Growth:
    """The drafter's tree, and then the retrieved guesses whose first token the drafter finds plausible.

    They have `retrieved` nodes of the budget to themselves. With none, they compete with the drafter's for all of it.
    """
    fusion = Fusion(draft, proposers, None)
    draft.reach = min(draft.reach, depth)  # Retrieval may go deeper than the drafter.
    draft.budget -= retrieved
    yield from grow_tree(draft, width, fusion=fusion)
    draft.reserved = draft.best() if retrieved else []
    draft.budget += retrieved
    plausible = draft.sampler.rank(draft.rows[ROOT], (), prune)[0] if ROOT in draft.rows else None
    fusion.query_proposers(ROOT, plausible)
    fusion.expand_best_first(fusion.proposed(ROOT))


def grow_auto(draft: Draft, width: int, proposers: Sequence[Proposer], odds: RequestAcceptance) -> Growth:
    """Starts from the sources' guesses, and makes only the drafter's passes that should pay.

    A pass scores guessed nodes along with their parents, so the sources are the drafter's second stage as well.
    """
    fusion = Fusion(draft, proposers, odds)
    fusion.expand_best_first()
    while nodes := _worth_scoring(draft, odds, width):
        yield nodes
        _expand(draft, fusion, nodes, width)
        fusion.expand_best_first()


def _worth_scoring(draft: Draft, odds: RequestAcceptance, width: int) -> list[int]:
    assert draft.costs
    nodes = _to_score(draft, width)
    tree, min_path_prob = draft.tree, draft.min_path_prob()
    hopes: dict[int, float] = {}  # A node's chance if this pass confirms the guesses that lead to it.
    gain, profits = 0.0, [0.0]
    for rows, node in enumerate(nodes, 1):
        chance = draft.path_probs[node]
        hope = hopes[node] = max(chance, hopes.get(tree.parents[node], 0.0) * CONFIRMED)
        guessed = max((draft.accept_probs[child] for child in tree.children[node].values()), default=0.0)
        gain += chance / hope * odds.gain(hope, min_path_prob) * (1 - guessed)
        profits.append(
            gain
            - (RANKING * rows * draft.costs.draft_pass_cost(1) if draft.one_shot else draft.costs.draft_pass_cost(rows))
        )
    count = profits.index(max(profits))
    if (
        nodes
        and not count
        and not draft.passes
        and odds.shared.affords_probe(draft.costs.draft_pass_cost(1 + draft.backlog))
    ):
        count = 1
    return nodes[:count]
