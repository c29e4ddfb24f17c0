"""A small language model as the drafter."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from drafttree.drafters.draft import Draft
from drafttree.drafters.trim import Shortlist
from drafttree.models.base import Feed, Model, State, chain, split_rows
from drafttree.tree import ROOT

CHUNK_TOKENS = 192


@dataclass(eq=False)
class Follower:
    """The draft model's memory of one request. It may lag behind the text, and catches up when next asked."""

    state: State
    shortlist: Shortlist | None
    places: dict[int, int] = field(default_factory=dict)  # Where each scored node lies among the tentative ones.


class DraftModel:
    def __init__(self, model: Model) -> None:
        self.model = model

    def open(self, shortlist: Shortlist | None) -> Follower:
        return Follower(self.model.open(), shortlist)

    def free(self, follower: Follower) -> None:
        self.model.free(follower.state)

    def catch_up(self, follower: Follower, draft: Draft) -> float:
        """Reads the prompt, and returns how long that took. A short backlog rides along with the root."""
        state, sampler = follower.state, draft.sampler
        start = time.perf_counter()
        self._read(state, sampler.tokens, sampler.prompt_length)
        prefill_seconds = time.perf_counter() - start
        if len(sampler.tokens) - state.length > CHUNK_TOKENS:
            self._read(state, sampler.tokens, len(sampler.tokens) - 1)
        return prefill_seconds

    def _read(self, state: State, text: Sequence[int], end: int) -> None:
        while state.length < end:
            tokens = self._known(text[state.length : min(end, state.length + CHUNK_TOKENS)])
            self.model.hidden([Feed(state, tokens, chain(len(tokens)), 0)])
            self.model.commit(state, range(len(tokens)))

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target's vocabulary may be padded further than ours. Any stand-in will do: it only affects guesses."""
        return [token if token < self.model.vocab_size else 0 for token in tokens]

    def _feed(self, follower: Follower, draft: Draft, nodes: Sequence[int]) -> Feed:
        state, tree = follower.state, draft.tree
        backlog = draft.sampler.tokens[state.length : -1] if nodes[0] == ROOT else []
        parents = [*chain(len(backlog)), *tree.pack(nodes, follower.places, len(state.parents) + len(backlog))]
        return Feed(state, self._known(backlog + [tree.tokens[node] for node in nodes]), parents, len(nodes))

    def score(self, jobs: Sequence[tuple[Follower, Draft, Sequence[int]]]) -> int:
        """Scores some nodes of each draft, in one pass. Returns the number of rows that it ran."""
        model, ops = self.model, self.model.ops
        feeds = [self._feed(*job) for job in jobs]
        hidden = model.hidden(feeds)
        starts = list(accumulate((feed.scored for feed in feeds), initial=0))
        groups = defaultdict(list)
        for index, (follower, _, _) in enumerate(jobs):
            groups[follower.shortlist.head if follower.shortlist else None].append(index)
        for head, indices in groups.items():
            own = ops.take(hidden, [row for index in indices for row in range(starts[index], starts[index + 1])])
            counts = [feeds[index].scored for index in indices]
            shortlists = [shortlist for index in indices if (shortlist := jobs[index][0].shortlist)]
            logits = head.logits(own, shortlists, counts) if head else ops.linear(own, model.head, model.norm)
            for index, rows in zip(indices, split_rows(logits, counts), strict=True):
                _, draft, nodes = jobs[index]
                draft.rows.update(zip(nodes, rows, strict=True))
                draft.passes += 1
        return sum(len(feed.tokens) for feed in feeds)

    def keep(self, follower: Follower, path: Sequence[int]) -> None:
        """Commits as much of the accepted path, from the root on, as was scored."""
        places, follower.places = follower.places, {}
        if places:
            self.model.commit(
                follower.state, [*range(places[ROOT]), *(places[node] for node in path if node in places)]
            )
