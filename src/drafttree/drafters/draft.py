"""One request's tree while it grows, and the protocols around it."""

from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Protocol

from drafttree.backends.ops import Row
from drafttree.sampling.sampler import Sampler
from drafttree.tree import Tree


class Market(Protocol):
    """What guesses cost in this step. The unit is tokens: those that the same time would otherwise yield."""

    def hurdle(self, chances: Sequence[float]) -> float:
        """The chance that one more node must have to be worth verifying, beside nodes with these (falling) chances."""

    def pass_price(self, rows: int) -> float:
        """Of one pass of the drafter."""


class Draft:
    def __init__(
        self, sampler: Sampler, budget: int = 0, depth: int = 0, reach: int = 0, market: Market | None = None
    ) -> None:
        self.sampler = sampler
        self.budget = budget  # The most nodes to verify, not counting the root.
        self.depth = depth
        self.reach = reach  # The drafter can score nodes above this depth; its context ends there.
        self.market = market  # None if the size is fixed.
        self.tree = Tree(sampler.tokens[-1])
        self.chances = [1.0]  # That verification reaches each node. A child's never exceeds its parent's.
        self.evidence: dict[int, tuple[Hashable, float]] = {}  # For `Odds`: the kind of guess, and its claimed rate.
        self.expanded: set[int] = set()  # The nodes that the drafter has scored.
        self.passes = 0

    def add(self, parent: int, token: int, rate: float = 1.0) -> int:
        """`rate` is the chance of acceptance once verification has reached the parent."""
        node = self.tree.add(parent, token)
        if node == len(self.chances):
            self.chances.append(self.chances[parent] * rate)
        return node

    def can_grow(self, node: int) -> bool:
        return self.tree.depth(node) < self.depth and not (node and self.tree.tokens[node] in self.sampler.end_tokens)

    def can_expand(self, node: int) -> bool:
        return node not in self.expanded and self.tree.depth(node) < self.reach and self.can_grow(node)

    def best(self) -> list[int]:
        """The likeliest nodes within the budget, likeliest first. Any start of this list hangs together."""
        return sorted(range(1, len(self.chances)), key=self.chances.__getitem__, reverse=True)[: self.budget]


# A policy grows one tree. It yields the nodes that the drafter should score next, parents first, and is sent their
# logits. So it reads like its algorithm, while the engine packs the passes of many requests together.
Growth = Generator[list[int], list[Row], None]
Policy = Callable[[Draft], Growth]
