"""The rules that decide which guesses to keep."""

from collections.abc import Mapping

from drafttree.backends.ops import Row
from drafttree.sampling.sampler import Sampler
from drafttree.tree import ROOT, Tree


def match(tree: Tree, rows: Mapping[int, Row], sampler: Sampler) -> list[int]:
    """Samples as plain decoding would, and goes on for as long as the sample was guessed.

    `rows` has the target's logits for the nodes that it scored. The result depends on no guess.
    """
    tokens: list[int] = []
    node = ROOT
    while node in rows:
        tokens.append(sampler.sample(rows[node], tokens))
        node = tree.children[node].get(tokens[-1], -1)
    return tokens
