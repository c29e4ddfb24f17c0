"""A small language model as the drafter."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from drafttree.drafters.base import DrafterStatus, Job, apply_head
from drafttree.drafters.trim import Shortlist, TrimmedHead
from drafttree.models.base import Feed, Model, State, chain
from drafttree.speculation.draft import Draft
from drafttree.tree import ROOT

CHUNK_TOKENS = 192
OPENING_SHARE = 16  # This fraction of a window goes to the start of the text: attention needs its first tokens.
SLACK = 3  # A window grows to this many times its size before it is cut again, which takes a new prefill.
SKIPS_KEPT = 32


@dataclass(eq=False)
class Follower:
    """The draft model's memory of one request. It may lag behind the text, and catches up when next asked."""

    state: State
    shortlist: Shortlist | None
    places: dict[int, int] = field(default_factory=dict)  # Where each scored node lies among the tentative ones.
    skipped: int = 0  # Tokens that it left out after the text's opening.

    @property
    def position(self) -> int:
        """In the text, of the first token that it has yet to read."""
        return self.state.length + self.skipped


class DraftModel:
    kind, reads = "model", False
    own_head: TrimmedHead | None = None

    def __init__(self, model: Model) -> None:
        self.model = model
        self._skips: deque[tuple[int, int]] = deque(maxlen=SKIPS_KEPT)  # Where recent windows were cut, and how much.

    def open(
        self, shortlist: Shortlist | None, text: Sequence[int], prompt: Sequence[int], window: int | None
    ) -> Follower:
        """Starts from whichever cached reading gets furthest into the text. That of a long chat has a gap."""

        def reading(opening: int, skipped: int) -> list[int]:
            return self._known([*text[:opening], *text[opening + skipped :]])

        reaches = {(0, 0): self.model.cache.cached(reading(0, 0))}
        for opening, skipped in set(self._skips) if window and len(text) > window else ():
            length = self.model.cache.cached(reading(opening, skipped))
            if length > 2 * opening:
                reaches[opening, skipped] = length + skipped
        opening, skipped = max(reaches, key=reaches.__getitem__)
        return Follower(self.model.open(reading(opening, skipped), self._known(prompt)), shortlist, skipped=skipped)

    def free(self, draft_state: Follower) -> None:
        self.model.free(draft_state.state)

    def view(self, draft_state: Follower, length: int, window: int | None) -> DrafterStatus:
        """With a window, it skips the middle of a text that is far ahead of it, or has grown too long."""
        position, skipped = draft_state.position, draft_state.skipped
        if window and not self.model.max_source:  # An encoder must see all of its source.
            limit = min(SLACK * window, self.model.max_context * 7 // 8)
            window = min(window, max(2, limit // 2))
            if length - position > window or length - skipped > max(window, limit):
                return DrafterStatus(window, window - 1, self.model.max_context - window + 1, restarts=True)
        return DrafterStatus(length - skipped, length - 1 - position, self.model.max_context - length + skipped + 1)

    def catch_up(self, draft_state: Follower, draft: Draft, window: int | None) -> float:
        """Returns the seconds that it spent on the prompt. A short backlog rides along with the root."""
        text, start = draft.sampler.tokens, time.perf_counter()
        view = self.view(draft_state, len(text), window)
        unread = draft_state.position < draft.sampler.prompt_length
        if view.restarts:
            self.free(draft_state)
            draft_state.state, draft_state.skipped = self.model.open(), 0
            self._read(draft_state, text, view.length // OPENING_SHARE)
            draft_state.skipped = len(text) - view.length
            self._skips.append((draft_state.state.length, draft_state.skipped))
        self._read(draft_state, text, draft.sampler.prompt_length)
        prefill_seconds = time.perf_counter() - start if unread else 0.0
        if len(text) - draft_state.position > CHUNK_TOKENS:
            self._read(draft_state, text, len(text) - 1)
        return prefill_seconds

    def _read(self, draft_state: Follower, text: Sequence[int], end: int) -> None:
        while draft_state.position < end:
            tokens = self._known(text[draft_state.position : min(end, draft_state.position + CHUNK_TOKENS)])
            self.model.forward([Feed(draft_state.state, tokens, chain(len(tokens)), 0)])
            self.model.commit(draft_state.state, range(len(tokens)))

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target's vocabulary may be padded further than ours. Any stand-in will do: it only affects guesses."""
        return [token if token < self.model.vocab_size else 0 for token in tokens]

    def _feed(self, draft_state: Follower, draft: Draft, nodes: Sequence[int]) -> Feed:
        state, tree = draft_state.state, draft.tree
        backlog = draft.sampler.tokens[draft_state.position : -1] if nodes[0] == ROOT else []
        parents = [*chain(len(backlog)), *tree.pack(nodes, draft_state.places, len(state.parents) + len(backlog))]
        return Feed(state, self._known(backlog + [tree.tokens[node] for node in nodes]), parents, 0, len(nodes))

    def score(self, jobs: Sequence[Job]) -> int:
        feeds = [self._feed(*job) for job in jobs]
        shortlists, counts = [draft_state.shortlist for draft_state, _, _ in jobs], [feed.hidden_rows for feed in feeds]
        logits = apply_head(self.model, self.model.forward(feeds).hidden, shortlists, counts)
        for (_, draft, nodes), rows in zip(jobs, logits, strict=True):
            draft.scored(nodes, rows)
        return sum(len(feed.tokens) for feed in feeds)

    def keep(self, draft_state: Follower, path: Sequence[int]) -> None:
        """Commits as much of the accepted path, from the root on, as was scored."""
        places, draft_state.places = draft_state.places, {}
        if places:
            self.model.commit(
                draft_state.state, [*range(places[ROOT]), *(places[node] for node in path if node in places)]
            )
