"""Policies that guess the target's own sample, by ranking tokens under the noise that it will use.

Nothing here is drawn at random, so nodes may be pruned, reordered and merged freely, and are verified by matching.
"""

from collections.abc import Sequence

from drafttree.speculation.control.acceptance import RequestAcceptance
from drafttree.speculation.draft import Draft, Growth, Proposer
from drafttree.speculation.policies.fusion import Fusion
from drafttree.tree import ROOT

SCORE_TEMPERATURE = 0.6  # A softmax of the drafter's noisy scores at this temperature gives its guesses' priors.
PREFETCH_MIN_PROB = 0.12  # A second stage's guess joins a draft pass if it is this likely to be needed. A row is cheap.
PREFETCH_DEPTH = 3


def _open_nodes(draft: Draft) -> list[int]:
    """The nodes whose children could still make it into the budget, likeliest first."""
    return [ROOT, *draft.best()[: draft.limits.budget - 1]]


def nodes_to_score(draft: Draft, width: int) -> list[int]:
    """The `width` likeliest open nodes that lack logits, with any forced nodes that lead to them."""
    if draft.sampler.constraint:
        for node in _open_nodes(draft):
            draft.add_forced(node)
    nodes = [node for node in _open_nodes(draft) if draft.can_score(node)]
    with_a_choice = [index for index, node in enumerate(nodes) if not draft.forced.get(node)][:width]
    return nodes[: with_a_choice[-1] + 1] if with_a_choice else []


def add_top_tokens(draft: Draft, fusion: Fusion, nodes: Sequence[int], width: int) -> None:
    """Gives each of these scored nodes the drafter's `width` best tokens as children."""
    asked = ((draft.logits[node], draft.tree.paths[node]) for node in nodes)
    for node, (tokens, probs) in zip(nodes, draft.sampler.ranks(asked, width, SCORE_TEMPERATURE), strict=True):
        priors = dict(zip(tokens, probs, strict=True))
        fusion.add_drafted(node, fusion.add_joined(node, priors, only_best=width == 1) if draft.limits.join else priors)


def grow_tree(draft: Draft, width: int, second_stage: Proposer | None = None, fusion: Fusion | None = None) -> Growth:
    """Scores the likeliest open nodes in each pass. With a width of 1, the tree is a chain.

    A second stage guesses the nodes that the drafter will want next, and has them scored in the same pass. Its guesses
    are no candidates themselves: they have a probability of 0 until the drafter proposes them.
    """
    fusion = fusion or Fusion(draft, (), None)
    childless: set[int] = set()  # Nodes that have logits, and no children from them yet.
    while draft.passes < min(draft.limits.depth, draft.limits.max_scored_depth):
        nodes = nodes_to_score(draft, width)
        if not nodes:
            return
        if second_stage:
            with_a_choice = [node for node in nodes if not draft.forced.get(node)]
            top_prob = draft.path_probs[nodes[0]]
            nodes += [guess for node in with_a_choice for guess in _prefetch(draft, second_stage, node, top_prob)]
        yield nodes
        childless.update(nodes)
        while ready := [node for node in _open_nodes(draft) if node in childless]:
            childless.difference_update(ready)
            add_top_tokens(draft, fusion, ready, width)


def _prefetch(draft: Draft, proposer: Proposer, node: int, top_prob: float) -> list[int]:
    """The chain of the proposer's first guesses below a node. `top_prob` is that of the pass's likeliest node."""
    nodes: list[int] = []
    prob = draft.path_probs[node] / top_prob
    while len(nodes) < PREFETCH_DEPTH and (guesses := proposer.guess(draft.sampler.tokens, draft.tree.paths[node])):
        prob *= guesses[0].prior
        node = draft.add(node, guesses[0].token, 0.0, proposer.name)
        if prob < PREFETCH_MIN_PROB or not draft.can_score(node):
            break
        nodes.append(node)
    return nodes


def grow_beam(draft: Draft, width: int) -> Growth:
    """Beam search. The tree is what the last beams spell, so a prefix that they have in common is verified once."""
    sampler, tree = draft.sampler, draft.tree
    score_temperature = SCORE_TEMPERATURE if sampler.params.temperature else 1.0
    beams = [ROOT]
    while live := [node for node in beams if draft.can_score(node)]:
        yield live
        ranked = sampler.ranks(((draft.logits[node], tree.paths[node]) for node in live), width, score_temperature)
        children = [
            draft.add(node, token, prob)
            for node, ranking in zip(live, ranked, strict=True)
            for token, prob in zip(*ranking, strict=True)
        ]
        ended = [node for node in beams if node not in live]
        beams = sorted([*ended, *children], key=draft.path_probs.__getitem__, reverse=True)[:width] or beams

    kept = {node for beam in beams for node in tree.follow(tree.paths[beam])}
    for node in range(1, len(tree)):
        if node not in kept and tree.parents[node] in kept:
            draft.add(tree.parents[node], tree.tokens[node], 0.0)  # Prunes the branch.


def grow_lookup(draft: Draft, proposers: Sequence[Proposer], acceptance: RequestAcceptance | None = None) -> Growth:
    """A tree of the proposers' guesses alone."""
    Fusion(draft, proposers, acceptance).expand_best_first()
    yield from ()


def grow_rasd(
    draft: Draft, width: int, depth: int, proposers: Sequence[Proposer], prune: int, retrieved: int
) -> Growth:
    """The drafter's tree, and then the retrieved guesses whose first token is among the drafter's top `prune`.

    They have `retrieved` nodes of the budget to themselves. With none, they compete with the drafter's for all of it.
    Only the drafter's tree is limited to `depth`.
    """
    fusion = Fusion(draft, proposers, None)
    with draft.narrowed(draft.limits.budget - retrieved, max_scored_depth=depth):
        yield from grow_tree(draft, width, fusion=fusion)
        draft.reserved = draft.best() if retrieved else []
    plausible = draft.sampler.rank(draft.logits[ROOT], (), prune)[0] if ROOT in draft.logits else None
    fusion.query_proposers(ROOT, plausible)
    fusion.expand_best_first(fusion.proposed(ROOT))
