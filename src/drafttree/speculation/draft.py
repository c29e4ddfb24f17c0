"""One request's tree while it grows, and the protocols around it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from drafttree.backends.ops import Matrix, Row
from drafttree.models.base import State
from drafttree.sampling.draws import Draws
from drafttree.sampling.sampler import Sampler
from drafttree.sampling.verify import ScoredTree
from drafttree.tree import Tree

DRAFTER = "draft model"
GRAMMAR = "grammar"
TAIL = 32  # The most tokens of context that a source looks at.


class Guess(NamedTuple):
    token: int
    prior: float  # The chance of acceptance, as its maker sees it.
    kind: Hashable  # Guesses of one kind are right equally often, which `AcceptanceStats` learns.


class Proposer(Protocol):
    """Guesses for one request that cost no pass."""

    name: str

    def guess(self, tail: tuple[int, ...], depth: int) -> list[Guess]:
        """What may follow `tail`, whose last `depth` tokens are guesses themselves."""

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        """Called after each pass of the target, once `tokens` have joined the text."""


class Reader(Protocol):
    """Wants the target's hidden states of one request."""

    whole: bool  # Whether those of all tokens, or only the last that each pass leaves in the text.

    def read(self, state: State, text: Sequence[int], hidden: Matrix, rows: Sequence[int]) -> None:
        """These rows of `hidden` belong to the last tokens of `text` that `state` has committed."""


class Market(Protocol):
    """What guesses cost in this step. The unit is tokens: those that the same time would otherwise yield."""

    def min_path_prob(self, path_probs: Sequence[float]) -> float:
        """The chance that one more node must have to be worth verifying, beside nodes with these (falling) chances."""

    def draft_pass_cost(self, rows: int) -> float:
        """Of one pass of the drafter."""


class Draft:
    def __init__(
        self, sampler: Sampler, budget: int = 0, depth: int = 0, reach: int = 0, costs: Market | None = None
    ) -> None:
        self.sampler = sampler
        self.budget = budget  # The most nodes to verify, not counting the root.
        self.depth = depth
        self.reach = reach  # The drafter can score only nodes above this depth, as when its context ends there.
        self.costs = costs  # None if the size is fixed.
        self.backlog = 0  # Tokens that the drafter must read before it can score the root.
        self.passes = 0
        self.one_shot = False  # The drafter has guessed at every depth already, so more nodes need no pass.
        self.single = False  # Only one branch is to be verified.

        self.tree = Tree(sampler.tokens[-1])
        self.accept_probs = [1.0]  # The chance of acceptance, once verification has reached the parent.
        self.path_probs = [1.0]  # That verification reaches the node: the product of the rates along its path.
        self.origins = [""]  # Who proposed the node.
        self.rows: dict[int, Row] = {}  # The drafter's logits, for the nodes that it has scored.
        self.evidence: defaultdict[int, list[Guess]] = defaultdict(list)  # All guesses at what follows a node.
        self.reserved: list[int] = []  # Nodes that are verified whatever their chances, parents first.
        self.forced: dict[int, bool] = {}  # Whether the grammar leaves a node only one child, once that was asked.
        self.draws: Draws | None = None  # Set if the tree was sampled.

    def add(self, parent: int, token: int, rate: float = 1.0, origin: str = DRAFTER) -> int:
        """Adds a node, or revises it if it is there."""
        node = self.tree.add(parent, token)
        if node == len(self.accept_probs):
            self.accept_probs.append(rate)
            self.path_probs.append(self.path_probs[parent] * rate)
            self.origins.append(origin)
            return node
        self.accept_probs[node], self.origins[node] = rate, origin
        stale = [node]
        for below in stale:
            self.path_probs[below] = self.path_probs[self.tree.parents[below]] * self.accept_probs[below]
            stale += self.tree.children[below].values()
        return node

    def scored(self, nodes: Sequence[int], rows: Sequence[Row]) -> None:
        """Takes the logits from one pass of the drafter."""
        self.rows.update(zip(nodes, rows, strict=True))
        self.passes += 1

    def force(self, node: int) -> None:
        """Adds the tokens that the grammar forces after a node. They need no guess."""
        constraint = self.sampler.constraint
        if constraint and node not in self.forced:
            for token in constraint.forced(self.tree.paths[node])[: self.depth - self.tree.depth(node)]:
                self.forced[node] = True
                node = self.add(node, token, 1.0, GRAMMAR)
            self.forced[node] = False

    def tail(self, node: int) -> tuple[int, ...]:
        return (*self.sampler.tokens[-TAIL:], *self.tree.paths[node])[-TAIL:]

    def can_grow(self, node: int) -> bool:
        return self.tree.depth(node) < self.depth and not (node and self.tree.tokens[node] in self.sampler.end_tokens)

    def can_score(self, node: int) -> bool:
        return node not in self.rows and self.tree.depth(node) < self.reach and self.can_grow(node)

    def best(self) -> list[int]:
        """The reserved nodes, then the likeliest, within the budget. Any start of this list hangs together."""
        path_probs = self.path_probs
        if self.single:
            path = [0]
            while len(path) <= self.budget and (children := self.tree.children[path[-1]].values()):
                path.append(max(children, key=path_probs.__getitem__))
            return path[1:]
        nodes = [node for node in range(1, len(path_probs)) if path_probs[node] > 0 and node not in self.reserved]
        return [*self.reserved, *sorted(nodes, key=path_probs.__getitem__, reverse=True)][: self.budget]

    def min_path_prob(self) -> float:
        """The chance that a new node needs, to be verified."""
        path_probs = [self.path_probs[node] for node in self.best()]
        full = path_probs[-1] if len(path_probs) == self.budget else 0.0
        return max(full, self.costs.min_path_prob(path_probs)) if self.costs else full


# A policy grows one tree. It yields the nodes that the drafter should score next, parents first, and resumes with their
# logits in `rows`. So it reads like its algorithm, while the engine packs many requests into each pass.
Growth = Iterator[list[int]]
Policy = Callable[[Draft], Growth]
