"""What the engine knows of a model."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Protocol

from drafttree.backends.ops import Matrix, Ops, Row
from drafttree.models.lm_head import LmHead
from drafttree.models.sparsity import Sparsity
from drafttree.text.rewrites import Rewrites

Verifies = Literal["trees", "chains", "nothing"]  # What a model can score in one pass, and then take back.


class State(Protocol):
    """What a model has cached of one sequence: the committed text, and a tree of tentative nodes after it."""

    length: int  # Committed tokens
    parents: list[int]  # For each tentative node, the index of its parent; -1 is the end of the committed text.


class Feed(NamedTuple):
    """One sequence's rows in a pass: its new tentative nodes."""

    state: State
    tokens: Sequence[int]
    parents: Sequence[int]  # Indices among the state's tentative nodes, earlier ones included; -1 is the text's end.
    logit_rows: int  # How many of the last rows need logits.
    hidden_rows: int = 0  # How many of the last rows need their hidden states.

    @property
    def kept_rows(self) -> int:
        """The last rows that go through every layer. The others only leave their keys and values."""
        return max(self.logit_rows, self.hidden_rows)


class Output(NamedTuple):
    """What a pass computes. Its matrices hold the `kept_rows` of each feed, one feed after another."""

    logits: list[list[Row]]  # For each feed, its last `logit_rows`.
    hidden: Matrix  # [rows, hidden_size], as `lm_head` takes it: before the final norm. Without an `lm_head`, logits.
    taps: Sequence[Matrix] = ()  # The same rows of the residual stream, as it enters each layer that was asked for.


def chain(count: int) -> range:
    """The parents of `count` tokens that follow the committed text in a row."""
    return range(-1, count - 1)


def split_rows(logits: Matrix, counts: Sequence[int]) -> list[list[Row]]:
    """Deals out the rows of `logits` in order, `counts[i]` of them to list i."""
    numbers = iter(range(sum(counts)))
    return [[Row(logits, next(numbers)) for _ in range(count)] for count in counts]


def finish_pass(model: "Network", feeds: Sequence[Feed], hidden: Matrix, taps: Sequence[Matrix] = ()) -> Output:
    """Applies the output head to the rows that need logits."""
    counts = [feed.logit_rows for feed in feeds]
    if not any(counts):
        return Output([[] for _ in feeds], hidden, taps)
    wanted = hidden
    if any(feed.kept_rows > feed.logit_rows for feed in feeds):
        ends = accumulate(feed.kept_rows for feed in feeds)
        rows = [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]
        wanted = model.ops.take(hidden, rows)
    return Output(split_rows(model.logits(wanted), counts), hidden, taps)


class PrefixCache(Protocol):
    """The pages of one model: those of open states, and idle ones that hold the prefixes of finished texts."""

    @property
    def pages_in_use(self) -> int: ...

    @property
    def idle_pages(self) -> int: ...

    def limit(self, pages: float, idle_pages: int) -> None:
        """Empties the cache, and sets when it evicts an idle page instead of growing.

        That is once it has `pages` pages in all, or `idle_pages` idle ones. Long texts raise the second limit.
        With no `idle_pages`, no prefix is kept.
        """

    def expect_rewrites(self, find: Callable[[], Rewrites]) -> None:
        """Learns which tokens of a chat's prompt its later turns will lack, such as an opening <think>.

        Only a cache that cannot go on from any prefix needs them, and calls `find`.
        """

    def cached(self, text: Sequence[int]) -> int:
        """How many tokens at the start of `text` are cached: the length of the state that `open` would return."""

    def forget(self) -> None:
        """Drops every cached prefix. Open states stay valid."""

    def clear(self) -> None:
        """Drops every prefix, and frees the pages of every open state."""


class NoPages:
    """The `PrefixCache` of a network without pages. It caches no prefix, and its states count against no limit."""

    pages_in_use = idle_pages = 0

    def limit(self, pages: float, idle_pages: int) -> None:
        pass

    def expect_rewrites(self, find: Callable[[], Rewrites]) -> None:
        pass

    def cached(self, text: Sequence[int]) -> int:
        return 0

    def forget(self) -> None:
        pass

    def clear(self) -> None:
        pass


class Window(NamedTuple):
    """The part of a network's cache that sliding-window layers take."""

    tokens: int = 0  # How many tokens it keeps.
    token_bytes: int = 0


class Network(Protocol):
    """What a language model and a trained drafter have in common: a cache to size, passes to time, and logits."""

    vocab_size: int
    max_context: int
    pass_bytes: int  # The size of the weights that a pass of one row reads.
    token_bytes: int  # The cache that one token takes.
    state_bytes: int  # The cache that one sequence takes beside its tokens, such as a recurrent state.
    window: Window  # Its `token_bytes` are a part of the network's.

    @property
    def ops(self) -> Ops: ...

    @property
    def cache(self) -> PrefixCache: ...

    @property
    def sparsity(self) -> Sparsity | None:
        """None for a dense model, and for a head: its few experts, if any, are a small part of its pass."""

    @property
    def lm_head(self) -> LmHead | None:
        """None for a model that transformers runs: its passes give logits in place of hidden states."""

    def logits(self, hidden: Matrix) -> Matrix:
        """Applies `lm_head`, if there is one."""

    def probe(self, rows: int, context: int) -> float:
        """Estimates the seconds of a pass of `rows` rows after `context` tokens, by timing a small part of one."""


class Model(Network, Protocol):
    """A language model, as target or drafter. `forward` adds tentative nodes to states, and `commit` keeps a path."""

    verifies: Verifies
    max_source: int  # For an encoder-decoder, the most tokens in a source, and in an answer. Otherwise 0.
    pass_weights: int  # The number of weights that one row reads.

    def open(self, text: Sequence[int] = (), prompt: Sequence[int] = ()) -> State:
        """A state that has already read as much of `text` as is cached. An encoder needs the whole `prompt` too."""

    def forward(self, feeds: Sequence[Feed], taps: Sequence[int] = ()) -> Output:
        """Runs all feeds in one pass. `taps` are the layers, from 0, whose inputs go into `Output.taps`."""

    def commit(self, state: Any, path: Sequence[int]) -> None:
        """Keeps the tentative nodes of one path, and forgets the others."""

    def free(self, state: Any) -> None: ...
