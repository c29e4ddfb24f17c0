"""What the engine knows of a model."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from drafttree.backends.ops import Matrix, Norm, Ops, Row, Weight

Verifies = Literal["trees", "chains", "nothing"]  # What a model can score in one pass, and then take back.


class State(Protocol):
    """A model's memory of one sequence."""

    length: int  # Committed tokens
    parents: list[int]  # Of the tentative nodes; -1 is the end of the committed text.


class Feed(NamedTuple):
    """New tentative nodes for one sequence. `parents` counts the state's earlier tentative nodes too."""

    state: State
    tokens: Sequence[int]
    parents: Sequence[int]
    scored: int  # How many of the last nodes need logits.


def chain(count: int) -> range:
    """The parents of `count` tokens that follow the committed text in a row."""
    return range(-1, count - 1)


def split_rows(logits: Matrix, counts: Sequence[int]) -> list[list[Row]]:
    numbers = iter(range(sum(counts)))
    return [[Row(logits, next(numbers)) for _ in range(count)] for count in counts]


class PrefixCache(Protocol):
    """All states of one model, and the prefixes that earlier ones left."""

    @property
    def pages_in_use(self) -> int: ...

    @property
    def idle_pages(self) -> int: ...

    def limit(self, pages: float, idle_pages: int) -> None:
        """Prefixes give way before it grows past `pages`, or with `idle_pages` of them. With none, it keeps none."""

    def cached(self, text: Sequence[int]) -> int:
        """The length of the state that `open` would return."""

    def forget(self) -> None:
        """Drops every prefix."""

    def clear(self) -> None:
        """Frees every state too."""


class NoPages:
    """The memory of something whose states go with their requests, outside the limit."""

    pages_in_use = idle_pages = 0

    def limit(self, pages: float, idle_pages: int) -> None:
        pass

    def cached(self, text: Sequence[int]) -> int:
        return 0

    def forget(self) -> None:
        pass

    def clear(self) -> None:
        pass


class Network(Protocol):
    """What it takes to give a model or a trained head its memory, to price its passes, and to trim its vocabulary."""

    norm: Norm  # Logits are head(norm(hidden state)), unless the head is None.
    head: Weight
    vocab_size: int
    max_context: int
    pass_bytes: int  # The size of the weights that one pass reads.
    token_bytes: int  # The cache that one token takes...
    state_bytes: int  # ...and that one sequence takes beside its tokens.

    @property
    def ops(self) -> Ops: ...

    @property
    def cache(self) -> PrefixCache: ...

    def logits(self, hidden: Matrix) -> Matrix: ...

    def probe(self, rows: int, context: int) -> float:
        """Estimates the seconds that a pass takes, by timing a small part of one."""


class Model(Network, Protocol):
    verifies: Verifies
    max_source: int  # Of an encoder-decoder: the most tokens in a source, and in an answer. Otherwise 0.
    pass_weights: int  # The number of weights that one pass reads.

    def open(self, text: Sequence[int] = (), prompt: Sequence[int] = ()) -> State:
        """A state that has already read as much of `text` as is cached. An encoder needs the whole `prompt` too."""

    def forward(self, feeds: Sequence[Feed]) -> list[list[Row]]:
        """Runs all feeds in one pass, and returns the logits that each asked for."""

    def hidden(self, feeds: Sequence[Feed]) -> Matrix:
        """The same pass, stopping before the norm and the head."""

    def commit(self, state: Any, path: Sequence[int]) -> None:
        """Keeps the tentative nodes of one path, and forgets the others."""

    def free(self, state: Any) -> None: ...
