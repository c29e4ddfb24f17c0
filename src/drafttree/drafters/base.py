"""The interface of a drafter that is a network: a small language model, or a head trained for the target.

A drafter holds the weights, and `open` gives each request a `DrafterState`. In a step, the speculator calls:

1. `state.status()`, to price the drafter's work;
2. `state.catch_up(...)`, once, if the tree's policy asks for any logits;
3. `drafter.score(jobs)`, once for each draft pass, for all requests together;
4. `state.commit(path, hidden)`, after the target's pass. Passes that read the prompt end with this too.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from drafttree.backends.ops import Matrix, Row
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.trim import Shortlist, TrimmedHead
from drafttree.models.base import Network, split_rows
from drafttree.tree import Tree


class DrafterContext(NamedTuple):
    """What a drafter is told of one request."""

    text: Sequence[int]  # The prompt and the output. It grows as the request goes on.
    prompt_length: int
    reusable: int  # How many of the first tokens may come from the prefix cache.
    shortlist: Shortlist | None  # The tokens to compute logits for. None is the whole vocabulary.
    window: int | None  # How many tokens of a long text it must read. None is all of them.
    own_prompt: Sequence[int] | None = None  # For a drafter with another tokenizer: the chat in its own template.

    @property
    def prompt(self) -> Sequence[int]:
        return self.text[: self.prompt_length]


class DrafterStatus(NamedTuple):
    """What drafting would take in this step."""

    context_tokens: int = 0  # The tokens that its passes will attend to.
    unread_tokens: int = 0  # The tokens that it must read before it can score the root.
    max_scored_depth: int = 0  # It can score the nodes whose depth is less. 0 means not even the root.
    suits_text: bool = True  # False if it knows that its guesses would not pay here.
    # For a drafter with another tokenizer: the one token that spells two, if there is one.
    join: Callable[[int, int], int | None] | None = None
    is_serial: bool = False  # A node needs its parent's output, so a pass with both runs the network twice.
    takes_placeholders: bool = False  # It only embeds a node's token, which may therefore be among `PendingTokens`.


class CatchUp(NamedTuple):
    """The result of reading text that a drafter had not seen."""

    rows: int = 0  # The tokens that it read.
    is_ready: bool = True  # Whether it can score the root now.
    is_prefill: bool = False  # Whether they included tokens of the prompt.


class DrafterState:
    """A drafter's memory of one request. It may lag behind the text, since an idle drafter reads nothing."""

    def __init__(self, context: DrafterContext) -> None:
        self.context = context

    @property
    def cached_tokens(self) -> int:
        """How many of the first tokens it needs no hidden states for. The target may take only those from its cache."""
        return self.context.reusable

    def status(self) -> DrafterStatus:
        raise NotImplementedError

    def catch_up(self, max_rows: int) -> CatchUp:
        """Reads about `max_rows` of the tokens that it has not seen, or fewer if that makes it ready."""
        return CatchUp()

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        """Ends a step. `path` is the tree's nodes that the target accepted, from the root on; the rest are forgotten.

        `hidden` is given if the drafter `needs_hidden`.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Gives back its pages."""


StateT = TypeVar("StateT", bound=DrafterState)


@dataclass(frozen=True)
class ScoreJob(Generic[StateT]):
    """One request's part in a draft pass."""

    state: StateT
    tree: Tree
    nodes: Sequence[int]  # Those that need logits. A node's parent is earlier in this list, or was in an earlier pass.


class DraftPass(NamedTuple):
    logits: list[list[Row]]  # For each job, one row for each of its nodes.
    rows: int  # The rows that the network ran, which is what the pass costs.
    generations: int = 1  # How many times in a row it ran. See `DrafterStatus.is_serial`.


class Drafter(Protocol[StateT]):
    kind: str
    needs_hidden: HiddenNeed
    taps: Sequence[int]  # The layers of the target whose inputs it needs, beside the last hidden state.
    one_shot: bool  # Whether a step's first pass gives the logits of every depth, so that later ones cost little.
    trained_vocabulary: TrimmedHead | None  # The output head that it was trained with, if that is a trimmed one.

    @property
    def network(self) -> Network:
        """Its weights and its cache, for setting limits on memory and for timing passes."""

    def open(self, context: DrafterContext) -> StateT:
        """A state that already has as much of the text as the drafter's cache holds."""

    def score(self, jobs: Sequence[ScoreJob[StateT]]) -> DraftPass:
        """The logits after each job's nodes, from one pass."""


AnyDrafter = Drafter[Any]


def apply_head(
    model: Network, hidden: Matrix, shortlists: Sequence[Shortlist | None], counts: Sequence[int]
) -> list[list[Row]]:
    """Each request's logits. Request i has the next `counts[i]` rows of `hidden`, and the head of `shortlists[i]`."""
    starts = list(accumulate(counts, initial=0))
    requests_by_head: defaultdict[TrimmedHead | None, list[int]] = defaultdict(list)
    for index, shortlist in enumerate(shortlists):
        requests_by_head[shortlist.head if shortlist else None].append(index)

    found: dict[int, list[Row]] = {}
    for head, indices in requests_by_head.items():
        rows = [row for index in indices for row in range(starts[index], starts[index + 1])]
        inputs = hidden if len(requests_by_head) == 1 else model.ops.take(hidden, rows)
        sizes = [counts[index] for index in indices]
        lists = [shortlist for index in indices if (shortlist := shortlists[index])]
        logits = head.logits(inputs, lists, sizes) if head else model.logits(inputs)
        found.update(zip(indices, split_rows(logits, sizes), strict=True))
    return [found[index] for index in range(len(counts))]
