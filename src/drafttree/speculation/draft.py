"""One request's tree while it grows, and the protocols around it.

Each node has two estimates. Its `accept_prob` is that of being accepted once its parent has been. Its `path_prob` is
the product of those along its path: the probability that it becomes output, and so the tokens that verifying it adds.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from drafttree.backends.ops import PendingTokens, Row
from drafttree.sampling.draws import Draws
from drafttree.sampling.sampler import Sampler
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.costs import StepCosts
from drafttree.tree import ROOT, Tree

# Makers of guesses that are not a `Proposer`.
DRAFTER = "draft model"
GRAMMAR = "grammar"


class Guess(NamedTuple):
    """A token that may follow a node."""

    token: int
    prior: float  # The probability of acceptance that its proposer claims.
    proposer: str
    kind: Hashable = (
        None  # A proposer's guesses of one kind are right equally often. `AcceptanceStats` learns how often.
    )


class Proposer(Protocol):
    """Guesses for one request that cost no pass of a network."""

    name: str

    def guess(self, text: Sequence[int], path: tuple[int, ...]) -> list[Guess]:
        """What may come after the request's text and then `path`, whose tokens are guesses themselves."""

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        """Learns from a pass of the target, once its `tokens` have joined the text."""


def last_tokens(text: Sequence[int], path: tuple[int, ...], count: int) -> tuple[int, ...]:
    """The end of a text that goes on with `path`."""
    return (*text[-count:], *path)[-count:]


@dataclasses.dataclass(frozen=True)
class DraftLimits:
    """What a tree may become in this step."""

    budget: int = 0  # The most nodes to verify, not counting the root.
    depth: int = 0
    max_scored_depth: int = 0  # The drafter scores only nodes whose depth is less, as when its context ends there.
    unread_tokens: int = 0  # The text that the drafter must read before it can score the root.
    is_serial: bool = False  # The drafter runs once for each generation among a pass's nodes.
    one_shot: bool = False  # The drafter's first pass gives the logits of every depth.
    chain_only: bool = False  # The target can verify only one branch.
    join: Callable[[int, int], int | None] | None = None  # As in `DrafterStatus`.
    takes_placeholders: bool = False  # Likewise.


NO_DRAFT = DraftLimits()


class Draft:
    def __init__(self, sampler: Sampler, limits: DraftLimits = NO_DRAFT, costs: StepCosts | None = None) -> None:
        self.sampler = sampler
        self.limits = limits
        self.costs = costs  # Given if the controller will size this tree. A fixed method's tree is verified whole.
        self.passes = 0  # The draft passes made for this tree so far.

        self.tree = Tree(sampler.tokens[-1])
        self.accept_probs = [1.0]
        self.path_probs = [1.0]
        self.origins = [""]  # Who proposed each node, for traces.
        self.logits: dict[int, Row] = {}  # The drafter's, after each node that it has scored.
        self.guesses: defaultdict[int, list[Guess]] = defaultdict(list)  # All that were made after each node.
        self.reserved: list[int] = []  # Nodes that are verified however unlikely they are, parents first.
        self.forced: dict[int, bool] = {}  # Whether the grammar leaves a node only one child, once that was asked.
        self.pending: dict[int, list[Guess]] = {}  # Guesses whose tokens are placeholders still.
        self.draws: Draws | None = None  # Set if the tree was sampled.

    @contextmanager
    def narrowed(self, budget: int, max_scored_depth: int) -> Iterator[None]:
        """Lowers the limits for one stage of a policy."""
        before = self.limits
        depth = min(before.max_scored_depth, max_scored_depth)
        self.limits = dataclasses.replace(before, budget=budget, max_scored_depth=depth)
        yield
        self.limits = before

    def add(self, parent: int, token: int, accept_prob: float = 1.0, origin: str = DRAFTER) -> int:
        """Adds a node. If it is there already, revises it and the path probabilities below it."""
        node = self.tree.add(parent, token)
        if node == len(self.accept_probs):
            self.accept_probs.append(accept_prob)
            self.path_probs.append(self.path_probs[parent] * accept_prob)
            self.origins.append(origin)
            return node
        self.accept_probs[node] = accept_prob
        self.origins[node] = origin
        stale = [node]
        for below in stale:
            self.path_probs[below] = self.path_probs[self.tree.parents[below]] * self.accept_probs[below]
            stale += self.tree.children[below].values()
        return node

    def add_logits(self, nodes: Sequence[int], logits: Sequence[Row]) -> None:
        """Takes the result of one pass of the drafter."""
        self.logits.update(zip(nodes, logits, strict=True))
        self.passes = 1 if self.limits.one_shot else self.passes + 1

    def resolve(self, pending: PendingTokens) -> None:
        """Replaces the placeholders in the tree and in the guesses by their tokens."""
        self.tree.fill_in(pending.resolve(self.tree.tokens))
        for node, guesses in self.pending.items():
            tokens = pending.resolve([guess.token for guess in guesses])
            self.guesses[node] += [Guess(token, *guess[1:]) for token, guess in zip(tokens, guesses, strict=True)]
        self.pending = {}

    def add_forced(self, node: int) -> None:
        """Adds the tokens that the grammar forces after a node. They need no guess."""
        constraint = self.sampler.constraint
        if constraint and node not in self.forced:
            for token in constraint.forced(self.tree.paths[node])[: self.limits.depth - self.tree.depth(node)]:
                self.forced[node] = True
                node = self.add(node, token, 1.0, GRAMMAR)
            self.forced[node] = False

    def can_grow(self, node: int) -> bool:
        ends_text = node != ROOT and self.tree.tokens[node] in self.sampler.end_tokens
        return self.tree.depth(node) < self.limits.depth and not ends_text

    def can_score(self, node: int) -> bool:
        return node not in self.logits and self.tree.depth(node) < self.limits.max_scored_depth and self.can_grow(node)

    def best(self) -> list[int]:
        """The nodes to verify, most deserving first: the reserved ones, then the likeliest, up to the budget.

        No node is likelier than its parent, so every prefix of this list is a tree. It leaves out the root.
        """
        path_probs, budget = self.path_probs, self.limits.budget
        if self.limits.chain_only:
            path = [ROOT]
            while len(path) <= budget and (children := self.tree.children[path[-1]].values()):
                path.append(max(children, key=path_probs.__getitem__))
            return path[1:]
        nodes = [node for node in range(1, len(path_probs)) if path_probs[node] > 0 and node not in self.reserved]
        return [*self.reserved, *sorted(nodes, key=path_probs.__getitem__, reverse=True)][:budget]

    def min_path_prob(self) -> float:
        """The path probability that a new node needs: to get into a full budget, and to pay for its row."""
        path_probs = [self.path_probs[node] for node in self.best()]
        to_displace = path_probs[-1] if len(path_probs) == self.limits.budget else 0.0
        to_pay = self.costs.min_path_prob(path_probs) if self.costs else 0.0
        return max(to_displace, to_pay)


# A policy grows one tree. It yields the nodes that the drafter should score next, parents first, and resumes with their
# rows in `draft.logits`. So it reads like its algorithm, while the speculator packs many requests into each pass.
Growth = Iterator[list[int]]
Policy = Callable[[Draft], Growth]
