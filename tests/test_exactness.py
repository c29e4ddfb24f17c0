"""Every verifier is exact with every tree that it may be paired with, and the known mistakes are not."""

from collections import Counter
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
from enumeration import TOKENS, Toy, beam_by_definition, bias, grow, outcomes, shape, trees
from scripted import SAMPLED
from tiny import p_value

from drafttree.backends.native import NativeOps
from drafttree.sampling import verify
from drafttree.sampling.draws import StepRng
from drafttree.speculation.methods import METHODS, VERIFIERS
from drafttree.speculation.policies import sampled

# Method, policy, budget, depth, and whether siblings are drawn with replacement.
TREES = {
    "chain": ("sd", partial(sampled.grow_chains, width=1), 3, 3, True),
    "2 chains": ("spectr", partial(sampled.grow_chains, width=2), 4, 2, True),
    "3 chains": ("spectr", partial(sampled.grow_chains, width=3), 6, 2, True),
    "branching 2x2": ("rsd-c", partial(sampled.grow_branching, branching=[2, 2]), 6, 2, False),
    "branching 4x1": ("rsd-c", partial(sampled.grow_branching, branching=[4, 1]), 8, 2, False),
    "beam 2x2": ("rsd-s", partial(beam_by_definition, width=2), 4, 2, False),
    "beam 2x3": ("rsd-s", partial(beam_by_definition, width=2), 6, 3, False),
    "dyspec": ("dyspec", sampled.grow_dyspec, 4, 3, False),
    "dyspec by layers": ("dyspec", partial(sampled.grow_dyspec_layers, threshold=0.25), 5, 3, False),
}


def test_every_sampled_method_is_covered():
    assert {tree[0] for tree in TREES.values()} == set(SAMPLED)


KINDS = ["random", "zeros", "equal", "disjoint", "with an end token"]
SLOW = {("beam 2x3", "equal")}  # The smaller beam has this.


@cache
def enumerated(name, kind):
    """A toy, and every tree that the policy can draw from it."""
    toy = Toy(kind, end_tokens={2} if kind == "with an end token" else ())
    return toy, trees(toy, *TREES[name][1:])


@pytest.mark.parametrize(("name", "kind"), [case for case in product(TREES, KINDS) if case not in SLOW])
@pytest.mark.slow
def test_verifiers_are_exact(name, kind):
    method, _, _, depth, _ = TREES[name]
    toy, found = enumerated(name, kind)
    assert sum(tree.weight for tree in found.values()) == pytest.approx(1)
    for verifier in METHODS[method].verifiers:
        rule = VERIFIERS[verifier] or (lambda scored, draws: verify.match(scored))
        assert bias(toy, found, rule, depth) < 1e-12, verifier


@pytest.mark.parametrize("name", ["branching 2x2", "beam 2x2", "beam 2x3", "dyspec", "2 chains"])
@pytest.mark.parametrize("kind", ["random", "with an end token"])
@pytest.mark.slow
@pytest.mark.thorough(every=4)
def test_the_real_dice_draw_the_enumerated_trees(name, kind):
    _, policy, *size = TREES[name]
    toy, found = enumerated(name, kind)
    ops = NativeOps(1)
    real = partial(sampled.grow_beam, width=2) if "beam" in name else policy
    drawn = Counter(shape(grow(toy, real, StepRng(ops, 1, position), *size).draws.root) for position in range(4000))
    assert drawn.keys() <= found.keys()
    assert p_value([drawn[key] for key in found], [tree.weight for tree in found.values()]) > 1e-3


def test_traversal_accepts_more_of_a_chain_than_rrs():
    toy = Toy("random")
    found = trees(toy, *TREES["chain"][1:]).values()

    def tokens_per_step(rule):
        def run(rng, draft):
            draft.draws.rng = rng
            return len(rule(verify.ScoredTree(draft.tree, dict.fromkeys(range(99), "target"), toy), draft.draws))

        return sum(t.weight * w * n for t in found for n, w in outcomes(partial(run, draft=t.draft)))

    assert 1 < tokens_per_step(verify.rrs) < tokens_per_step(verify.traversal)


def walk(draw):
    return [draw, *(below for child in draw.children for below in walk(child))]


def then(change):
    """RSD-C's tree, with `change` made to each list of siblings afterwards."""

    def policy(drawing):
        yield from sampled.grow_branching(drawing, [2, 2])
        for draw, probs in drawing.parents(walk(drawing.draws.root)):
            draw.children = change(drawing, draw.children, probs)

    return policy


def keep_top_by_path_probability(drawing, children, probs):
    toy, paths = drawing.draft.sampler, drawing.draft.tree.paths
    kept = sorted(paths[1:], key=lambda path: -toy.chance("draft", path))[:3]
    return [child for child in children if paths[child.node] in kept]


def one_level(choose):
    def policy(drawing):
        root = drawing.draws.root
        yield from drawing.score([root])
        for token in choose(drawing.rng, drawing.draws.draft_probs[root.node]):
            drawing.add(root, token)

    return policy


def resample_from_the_target(draws, candidates, target_probs, draft_probs):
    token, accepted = verify._reject_in_turn(draws, candidates, target_probs, draft_probs)
    return (token, True) if accepted else (draws.rng.pick(target_probs), False)


def skip_a_repeat_of_the_retrieved(draws, candidates, target_probs, draft_probs):
    retrieved, drawn = candidates
    if draws.rng.flip(target_probs[retrieved]):
        return retrieved, True
    rest = verify.without(target_probs, retrieved)
    return verify._reject_in_turn(draws, [drawn] * (drawn != retrieved), rest, draft_probs)


UNCHANGED = then(lambda drawing, children, probs: children)
RETRIEVED_AND_DRAWN = one_level(lambda rng, probs: [0, rng.pick(probs)])
MISTAKES = {
    "keeping the top nodes by path probability": (then(keep_top_by_path_probability), verify.rrs, False),
    "dropping an unlikely draw": (then(lambda _, draws, q: [d for d in draws if q[d.token] > 0.2]), verify.rrs, False),
    "sorting siblings": (then(lambda _, draws, q: sorted(draws, key=lambda d: -q[d.token])), verify.rrs, False),
    "treating top-k as samples": (one_level(lambda rng, q: np.argsort(-q)[:2]), verify.rrs, False),
    "the same, under traversal": (one_level(lambda rng, q: np.argsort(-q)[:2]), verify.traversal, False),
    "not removing a rejected sibling": (UNCHANGED, verify.rrs, True),
    "resampling from the target": (UNCHANGED, partial(verify._descend, choose=resample_from_the_target), False),
    "dividing by an untruncated q": (one_level(lambda rng, q: [rng.pick(q * (q > q.min()))]), verify.rrs, False),
    "testing a retrieved token with p/q": (one_level(lambda rng, q: [TOKENS - 1]), verify.rrs, False),
    "skipping a repeat": (RETRIEVED_AND_DRAWN, partial(verify._descend, choose=skip_a_repeat_of_the_retrieved), True),
    "K-SEQ without replacement": (UNCHANGED, verify.kseq, False),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_known_mistakes_fail_the_same_test(mistake):
    policy, verifier, replacement = MISTAKES[mistake]
    toys = [Toy("random", seed) for seed in range(4)]
    assert max(bias(toy, trees(toy, policy, 6, 2, replacement), verifier, 2) for toy in toys) > 0.005
