"""Records of each step's tree, for traces."""

from collections.abc import Sequence
from typing import NamedTuple

from drafttree.speculation.draft import Draft

TARGET = "target"  # The origin of a token that nobody guessed.


class Node(NamedTuple):
    token: int
    parent: int  # An index into the step's nodes; -1 for the root.
    origin: str
    path_prob: float | None  # Sampled trees have no estimate.


class Step(NamedTuple):
    nodes: list[Node]  # Those that the target verified.
    path: list[int]  # The root and the accepted nodes, as indices into `nodes`.
    tokens: list[int]  # Those emitted: one for each node of the path.
    draft_passes: int

    @property
    def origins(self) -> list[str]:
        """Who guessed each of the tokens. The last is the target's own."""
        return [*(self.nodes[place].origin for place in self.path[1:]), TARGET]


def record_step(draft: Draft, verified: Sequence[int], path: Sequence[int], tokens: Sequence[int]) -> Step:
    tree = draft.tree
    indices = {node: index for index, node in enumerate(verified)}
    nodes = [
        Node(
            token=tree.tokens[node],
            parent=indices.get(tree.parents[node], -1),
            origin=draft.origins[node],
            path_prob=None if draft.draws else draft.path_probs[node],
        )
        for node in verified
    ]
    return Step(nodes, [indices[node] for node in path], list(tokens), draft.passes)
