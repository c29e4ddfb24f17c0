"""SpecDec's Spec-Verification, for greedy decoding. It is lossy: it keeps guesses that the target only nearly chose."""

from drafttree.sampling.verify import ScoredTree
from drafttree.tree import ROOT

BETA, TAU = 3, 1.0  # The paper's.


def relaxed(scored: ScoredTree, beta: int, tau: float) -> list[int]:
    """The longest path whose tokens are each among the target's top `beta`, and within `tau` of its best logit.

    Ties go to the path that the target prefers earliest. An end token that it ranks first is never passed over.
    """
    tree, sampler = scored.tree, scored.sampler

    def longest(node: int) -> list[int]:
        tokens, logits = sampler.rank(scored.rows[node], tree.paths[node], beta)
        paths = [tokens[:1] or [scored.sample(node)]]  # With no token, that says why.
        if tokens[0] in sampler.end_tokens:
            return paths[0]
        for token, logit in zip(tokens, logits, strict=True):
            child = tree.children[node].get(token)
            if child is not None and child in scored.rows and logits[0] - logit <= tau:
                paths.append([token] if token in sampler.end_tokens else [token, *longest(child)])
        return max(paths, key=len)

    return longest(ROOT)
