"""A small language model as the drafter.

With a window, it skips the middle of a long text. It reads the opening, which attention needs as a sink, then leaves
out `skipped` tokens, and reads on from there. Its cache holds the two parts as one text.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.drafters.base import (
    CatchUp,
    DrafterContext,
    DrafterState,
    DrafterStatus,
    DraftPass,
    ScoreJob,
    apply_head,
)
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.trim import TrimmedHead
from drafttree.models.base import Feed, Model, chain
from drafttree.models.decoder import Decoder
from drafttree.tree import ROOT, Tree

CHUNK_TOKENS = 192  # The most rows of plain text in one pass.
OPENING_FRACTION = 1 / 16  # The part of a window that goes to the text's opening.
WINDOW_SLACK = 3  # What it has read may grow to this many windows before it starts again, which takes a new prefill.
GAPS_KEPT = 32


class Gap(NamedTuple):
    """The part of a text that was left out."""

    opening: int
    skipped: int


NO_GAP = Gap(0, 0)


class DraftModelState(DrafterState):
    def __init__(self, model: Model, recent_gaps: deque[Gap], context: DrafterContext) -> None:
        super().__init__(context)
        self._model = model
        self._recent_gaps = recent_gaps
        self._tentative: dict[int, int] = {}  # From each node scored in this step to its index among the state's.
        gap = self._best_cached_gap()
        self._skipped = gap.skipped
        self._state = model.open(self._reusable_without(gap), self._in_vocabulary(context.prompt))

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """The target's vocabulary may be padded further than ours. Any stand-in will do: it only affects guesses."""
        return [token if token < self._model.vocab_size else 0 for token in tokens]

    def _reusable_without(self, gap: Gap) -> list[int]:
        text = self.context.text[: self.context.reusable]
        return self._in_vocabulary([*text[: gap.opening], *text[gap.opening + gap.skipped :]])

    def _best_cached_gap(self) -> Gap:
        """An earlier turn of a long chat was cached with a gap. This finds the gap that gets furthest into the text."""
        cached, window = self._model.cache.cached, self.context.window
        positions = {NO_GAP: cached(self._reusable_without(NO_GAP))}
        if window and self.context.reusable > window:
            for gap in set(self._recent_gaps):
                length = cached(self._reusable_without(gap))
                if length > 2 * gap.opening:
                    positions[gap] = length + gap.skipped
        return max(positions, key=positions.__getitem__)

    @property
    def _position(self) -> int:
        """The index in the text of the first token that it has not read."""
        return self._state.length + self._skipped

    def _restart_length(self) -> int | None:
        """How many tokens to read afresh, if it lags by more than a window or has read too many. Otherwise None."""
        window, length = self.context.window, len(self.context.text)
        if not window or self._model.max_source:  # An encoder must see all of its source.
            return None
        limit = min(WINDOW_SLACK * window, self._model.max_context * 7 // 8)
        window = min(window, max(2, limit // 2))
        lags_too_far = length - self._position > window
        holds_too_much = length - self._skipped > max(window, limit)
        return window if lags_too_far or holds_too_much else None

    def status(self) -> DrafterStatus:
        if restart := self._restart_length():
            held, unread = restart, restart - 1
        else:
            length = len(self.context.text)
            held, unread = length - self._skipped, length - 1 - self._position
        depth = self._model.max_context - held + 1
        return DrafterStatus(held, unread, depth, takes_placeholders=isinstance(self._model, Decoder))

    def catch_up(self, max_rows: int) -> CatchUp:
        """Up to `CHUNK_TOKENS` of output may stay unread. They go through the root's pass, as more rows of it."""
        length, prompt_length = len(self.context.text), self.context.prompt_length
        is_prefill = self._position < prompt_length
        rows = 0
        if restart := self._restart_length():
            if max_rows <= 0:
                return CatchUp(is_ready=False)
            self._model.free(self._state)
            gap = Gap(int(restart * OPENING_FRACTION), length - restart)
            # From the text, the cache also learns where to save for the next turn.
            self._state, self._skipped = self._model.open(self._reusable_without(gap)), 0
            rows += self._read(gap.opening)
            self._skipped = gap.skipped
            self._recent_gaps.append(gap)
        rows += self._read(min(prompt_length, self._position + max_rows - rows))
        if length - self._position > CHUNK_TOKENS:
            rows += self._read(min(length - 1, self._position + max_rows - rows))
        is_ready = self._position >= prompt_length and length - self._position <= CHUNK_TOKENS
        return CatchUp(rows, is_ready, is_prefill)

    def _read(self, end: int) -> int:
        """Reads the text up to the index `end`. Returns how many tokens that was."""
        start = self._position
        for first in range(start, end, CHUNK_TOKENS):
            tokens = self._in_vocabulary(self.context.text[first : min(end, first + CHUNK_TOKENS)])
            self._model.forward([Feed(self._state, tokens, chain(len(tokens)), logit_rows=0)])
            self._model.commit(self._state, range(len(tokens)))
        return self._position - start

    def feed(self, tree: Tree, nodes: Sequence[int]) -> Feed:
        """The rows for these nodes. Unread text comes before the root."""
        unread = self.context.text[self._position : -1] if nodes[0] == ROOT else []
        first_node = len(self._state.parents) + len(unread)
        parents = [*chain(len(unread)), *tree.pack(nodes, self._tentative, first_node)]
        tokens = self._in_vocabulary([*unread, *(tree.tokens[node] for node in nodes)])
        return Feed(self._state, tokens, parents, logit_rows=0, hidden_rows=len(nodes))

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        """Keeps the text before the root, and as much of the path as was scored."""
        tentative, self._tentative = self._tentative, {}
        if tentative:
            scored = [tentative[node] for node in path if node in tentative]
            self._model.commit(self._state, [*range(tentative[ROOT]), *scored])

    def close(self) -> None:
        self._model.free(self._state)


class DraftModel:
    kind = "model"
    needs_hidden = HiddenNeed.NONE
    taps: Sequence[int] = ()
    one_shot = False
    trained_vocabulary: TrimmedHead | None = None

    def __init__(self, model: Model) -> None:
        self.network = model
        self._recent_gaps: deque[Gap] = deque(maxlen=GAPS_KEPT)

    def open(self, context: DrafterContext) -> DraftModelState:
        return DraftModelState(self.network, self._recent_gaps, context)

    def score(self, jobs: Sequence[ScoreJob[DraftModelState]]) -> DraftPass:
        feeds = [job.state.feed(job.tree, job.nodes) for job in jobs]
        hidden = self.network.forward(feeds).hidden
        shortlists = [job.state.context.shortlist for job in jobs]
        logits = apply_head(self.network, hidden, shortlists, [len(job.nodes) for job in jobs])
        return DraftPass(logits, rows=sum(len(feed.tokens) for feed in feeds))
