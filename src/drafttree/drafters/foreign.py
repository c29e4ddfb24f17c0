"""A small language model with another tokenizer as the drafter.

It reads the target's tokens spelled in its own pieces, and a chat in its own template. Its logits are those of the
pieces that are also tokens. A token of several pieces is guessed part by part: see `Fusion.add_joined`.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from threading import Event
from typing import Any

import numpy as np

from drafttree.backends.ops import Ids, Matrix, Weight
from drafttree.drafters.base import DrafterContext, DrafterStatus, DraftPass, ScoreJob, apply_head
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.model import GAPS_KEPT, DraftModelState, Gap
from drafttree.drafters.trim import TrimmedHead
from drafttree.errors import Cancelled, DrafttreeError
from drafttree.models.base import Feed, chain
from drafttree.models.decoder import Decoder
from drafttree.models.lm_head import LmHead
from drafttree.text.bridge import NO_TWIN, Bridge
from drafttree.text.tokenizer import Tokenizer
from drafttree.tree import ROOT, Tree

# Under `auto`, it stays idle while more than this part of the last tokens are no pieces, as in another script.
MOST_WITHOUT_TWIN, JUDGED_TOKENS = 0.45, 32


@dataclass(frozen=True)
class AliasedHead(LmHead):
    """A head that adds the probabilities of some more rows to those of its own columns."""

    aliases: tuple[Weight, Ids] | None = None  # Those rows, and each one's column.

    def __call__(self, hidden: Matrix) -> Matrix:
        if self.aliases is None:
            return super().__call__(hidden)
        weight, columns = self.aliases
        own, more = map(self.ops.to_numpy, self.call_subsets(hidden, [self, replace(self, weight=weight)]))
        merged = np.array(own, order="C")
        np.logaddexp.at(merged.T, columns, more.T)
        return self.ops.from_numpy(merged)


@dataclass(frozen=True, kw_only=True)
class TwinHead(LmHead):
    """The drafter's head, addressed by the target's tokens."""

    bridge: Bridge

    def known(self, ids: Ids) -> Ids:
        return np.compress(self.bridge.twins[ids] != NO_TWIN, ids)

    def subset(self, ids: Ids) -> LmHead:
        ops = self.ops
        head = AliasedHead(ops, ops.subset(self.weight, self.bridge.twins[ids]), self.norm, self.softcap)
        pieces, tokens = np.array([*self.bridge.aliases.items()], np.int32).reshape(-1, 2).T
        if not (kept := np.isin(tokens, ids)).any():
            return head
        columns = np.searchsorted(ids, tokens[kept]).astype(np.int32)
        return replace(head, aliases=(ops.subset(self.weight, pieces[kept]), columns))


class ForeignNetwork:
    """The draft model as a `Network` over the target's vocabulary."""

    def __init__(self, model: Decoder, bridge: Bridge) -> None:
        self.ops, self.cache, self.probe = model.ops, model.cache, model.probe
        self.max_context, self.pass_bytes, self.sparsity = model.max_context, model.pass_bytes, model.sparsity
        self.token_bytes, self.state_bytes, self.window = model.token_bytes, model.state_bytes, model.window
        self.vocab_size = len(bridge.twins)
        own = model.lm_head
        self.lm_head = TwinHead(own.ops, own.weight, own.norm, own.softcap, bridge=bridge)
        self._whole = TrimmedHead(self, np.arange(self.vocab_size, dtype=np.int32))

    def logits(self, hidden: Matrix) -> Matrix:
        return self._whole.logits(hidden, [None], [len(self.ops.to_numpy(hidden))])


class ForeignState(DraftModelState):
    """Its `context` has the text in pieces. The last piece stays unread, since the next token may change it."""

    def __init__(self, model: Decoder, bridge: Bridge, recent_gaps: deque[Gap], context: DrafterContext) -> None:
        self._bridge = bridge
        self._tokens = context.text
        self._spelled = context.prompt_length  # How many of the tokens are among the pieces.
        self._pieces = list(context.own_prompt or bridge.spell_text(context.prompt))
        self._prompt_pieces = len(self._pieces)
        self._spell_new_tokens()
        reusable = len(self._pieces) - 1 if context.reusable else 0
        super().__init__(
            model,
            recent_gaps,
            context._replace(text=self._pieces, prompt_length=self._prompt_pieces, reusable=reusable),
        )
        self._tails: dict[int, tuple[int, ...]] = {}  # For each scored node: the pieces from the text's last on.
        self._rows: dict[tuple[int, ...], int] = {}  # For each start of such a tail, its tentative node in the model.

    def _spell_new_tokens(self) -> None:
        for token in self._tokens[self._spelled :]:
            if len(self._pieces) > self._prompt_pieces:
                self._pieces[-1:] = self._bridge.follow(self._pieces[-1], token)
            else:
                self._pieces += self._bridge.spell(token)
        self._spelled = len(self._tokens)

    def status(self) -> DrafterStatus:
        self._spell_new_tokens()
        latest = self._bridge.twins[self._tokens[-JUDGED_TOKENS:]]
        suits_text = np.count_nonzero(latest == NO_TWIN) <= MOST_WITHOUT_TWIN * JUDGED_TOKENS
        return super().status()._replace(suits_text=bool(suits_text), join=self._bridge.join, takes_placeholders=False)

    def feed_pieces(self, tree: Tree, nodes: Sequence[int]) -> tuple[Feed, list[int]]:
        """The rows for these nodes' pieces, and the place of each node's last piece among the feed's hidden rows."""
        pieces = self._pieces[self._position : -1] if nodes[0] == ROOT else []
        parents = list(chain(len(pieces)))
        first = len(self._state.parents)
        first_hidden = first + len(pieces)
        if nodes[0] == ROOT:
            self._rows[()] = first_hidden - 1
        places = []
        for node in nodes:
            before = () if node == ROOT else self._tails[tree.parents[node]]
            tail = (
                (*before[:-1], *self._bridge.follow(before[-1], tree.tokens[node])) if before else (self._pieces[-1],)
            )
            self._tails[node] = tail
            for length in range(1, len(tail) + 1):
                row = self._rows.get(tail[:length])
                if row is None or (length == len(tail) and row < first_hidden):  # An earlier pass's result is gone.
                    self._rows[tail[:length]] = first + len(pieces)
                    pieces.append(tail[length - 1])
                    parents.append(self._rows[tail[: length - 1]])
            places.append(self._rows[tail] - first_hidden)
        return Feed(self._state, pieces, parents, 0, first + len(pieces) - first_hidden), places

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        """Keeps the rows that spell the new text, whichever nodes they were made for."""
        rows, self._rows, self._tails = self._rows, {}, {}
        if not rows:
            return
        root = len(self._pieces) - 1
        self._spell_new_tokens()
        tail = tuple(self._pieces[root:-1])
        while tail not in rows:
            tail = tail[:-1]
        kept = [rows[tail]]
        while kept[-1] >= 0:
            kept.append(self._state.parents[kept[-1]])
        self._model.commit(self._state, kept[-2::-1])


class ForeignDrafter:
    kind = "model"
    needs_hidden = HiddenNeed.NONE
    taps: Sequence[int] = ()
    one_shot = False
    trained_vocabulary: TrimmedHead | None = None

    def __init__(self, model: Decoder, tokenizer: Tokenizer, bridge: Bridge) -> None:
        self._model = model
        self.tokenizer = tokenizer
        self._bridge = bridge
        self._recent_gaps: deque[Gap] = deque(maxlen=GAPS_KEPT)
        self.network = ForeignNetwork(model, bridge)

    def own_prompt(self, messages: Sequence[Mapping[str, Any]], cancel: Event | None) -> list[int] | None:
        """A chat in the drafter's template. None if it has none, or if that refuses the chat."""
        with suppress(DrafttreeError):
            return self.tokenizer.encode_rendered(self.tokenizer.render_chat(messages, {}, cancel=cancel))
        Cancelled.check(cancel)
        return None

    def open(self, context: DrafterContext) -> ForeignState:
        return ForeignState(self._model, self._bridge, self._recent_gaps, context)

    def score(self, jobs: Sequence[ScoreJob[ForeignState]]) -> DraftPass:
        feeds, places = zip(*(job.state.feed_pieces(job.tree, job.nodes) for job in jobs), strict=True)
        starts = accumulate((feed.hidden_rows for feed in feeds), initial=0)
        rows = [start + place for start, own in zip(starts, places, strict=False) for place in own]
        hidden = self._model.ops.take(self._model.forward(feeds).hidden, rows)
        shortlists = [job.state.context.shortlist for job in jobs]
        logits = apply_head(self.network, hidden, shortlists, [len(job.nodes) for job in jobs])
        return DraftPass(logits, rows=sum(len(feed.tokens) for feed in feeds))
