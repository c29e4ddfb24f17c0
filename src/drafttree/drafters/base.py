"""What the engine knows of a drafter: a network that gives logits for the nodes of a tree."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from drafttree.backends.ops import Matrix, Row
from drafttree.drafters.trim import Shortlist, TrimmedHead
from drafttree.models.base import Network, split_rows
from drafttree.speculation.draft import Draft

Job = tuple[Any, Draft, Sequence[int]]  # A follower, its draft, and the nodes to score, parents first.


class DrafterStatus(NamedTuple):
    """What the drafter will have of a text, once it has caught up."""

    length: int = 0
    backlog: int = 0  # Tokens to read before the last.
    reach: int = 0  # It can score the nodes above this depth.
    restarts: bool = False


class Drafter(Protocol):
    """Its memory of one request is a follower, whose `position` is that of the first token that it has yet to read."""

    kind: str
    reads: bool  # Whether its followers are readers of the target's hidden states.
    own_head: TrimmedHead | None

    @property
    def model(self) -> Network: ...

    def open(self, shortlist: Shortlist | None, text: Sequence[int], prompt: Sequence[int], window: int | None) -> Any:
        """A follower that has as much of `text` as is cached."""

    def free(self, draft_state: Any) -> None: ...

    def view(self, draft_state: Any, length: int, window: int | None) -> DrafterStatus: ...

    def catch_up(self, draft_state: Any, draft: Draft, window: int | None) -> float:
        """Comes before a step's first pass. Returns the seconds that it spent on the prompt."""

    def score(self, jobs: Sequence[Job]) -> int:
        """Puts the logits of the jobs' nodes into their drafts, in one pass. Returns the rows that it ran."""

    def keep(self, draft_state: Any, path: Sequence[int]) -> None:
        """Ends a step in which the target accepted these nodes, from the root on."""


def apply_head(
    model: Network, hidden: Matrix, shortlists: Sequence[Shortlist | None], counts: Sequence[int]
) -> list[list[Row]]:
    """The logits of each request, whose `counts[i]` rows of `hidden` go through the head of `shortlists[i]`."""
    starts, groups = list(accumulate(counts, initial=0)), defaultdict(list)
    found: dict[int, list[Row]] = {}
    for index, shortlist in enumerate(shortlists):
        groups[shortlist and shortlist.head].append(index)
    for head, indices in groups.items():
        rows = [row for index in indices for row in range(starts[index], starts[index + 1])]
        own, sizes = hidden if len(groups) == 1 else model.ops.take(hidden, rows), [counts[index] for index in indices]
        lists = [shortlist for index in indices if (shortlist := shortlists[index])]
        logits = head.logits(own, lists, sizes) if head else model.logits(own)
        found.update(zip(indices, split_rows(logits, sizes), strict=True))
    return [found[index] for index in range(len(counts))]
