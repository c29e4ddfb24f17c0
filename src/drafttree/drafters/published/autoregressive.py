"""What EAGLE-3 and MTP share: a head that drafts a token at a time, from features and the token after them.

Row p pairs the target's features at position p with token p + 1, and predicts token p + 2. So the root's row is made
of the last features that the target computed, and a guess's row takes its parent's output in their place:

    text        a     b     c     d            a guess x after d
    row        0: features(a), b
                     1: features(b), c
                           2: features(c), d   3: output(2), x

Only rows made of the target's features stay in the cache. Those of guesses are dropped, accepted or not.
"""

import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from drafttree.backends.ops import Matrix, Norm, Span, Weight
from drafttree.cache.paged import PagedState, pages_for
from drafttree.cache.prefixes import Page
from drafttree.drafters.base import DrafterContext, DrafterState, DrafterStatus, DraftPass, ScoreJob, apply_head
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.published.base import Target
from drafttree.drafters.trim import TrimmedHead, default_size
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.base import Feed, Window, chain
from drafttree.models.blocks import Layer, PassInputs
from drafttree.models.lm_head import LmHead
from drafttree.models.loader import Loader
from drafttree.models.stack import Stack
from drafttree.tree import ROOT, Tree

WEIGHT_FORMAT: str | None = "int8"  # For float weights, where the back end has it.
MOST_UNREAD = 32  # The rows that may wait for the root's pass. An idle head reads them in one pass of their own.
MOST_SAVED = 128  # Texts whose last features are kept.
PROBED_TOKENS = 4096  # The rows of the output head that a probe times.
COMPARED_TOKENS = 32
# How far a copy of a target's matrix may differ from it, relative to its size: by rounding, or by quantization too.
FLOAT_TOLERANCE, GGUF_TOLERANCE = 0.02, 0.15


def open_loader(checkpoint: Checkpoint, target: Target, ignored: str) -> Loader:
    ops = target.model.ops
    return Loader(checkpoint, ops, WEIGHT_FORMAT if WEIGHT_FORMAT in ops.formats else None, "", ignored, None)


def own_or_shared(loader: Loader, name: str, width: int, target: Target, shared: Weight) -> Weight:
    """A matrix with a row for each token. It is `shared`, the target's, if the head has none or only a copy of that."""
    ops, vocab_size = loader.ops, target.model.vocab_size
    tensor = loader.unused.get(f"{name}.weight")
    if tensor and tensor.shape == (vocab_size, width):
        count = min(COMPARED_TOKENS, vocab_size)
        first = (vocab_size - count) // 4  # Both ends of a vocabulary have tokens that were never trained.
        own = ops.to_numpy(ops.embed(ops.weight(tensor.rows(first, count), None), range(count)))
        theirs = ops.to_numpy(ops.embed(shared, range(first, first + count)))
        tolerance = GGUF_TOLERANCE if loader.is_gguf or target.checkpoint.is_gguf else FLOAT_TOLERANCE
        if own.shape == theirs.shape and np.linalg.norm(own - theirs) <= tolerance * np.linalg.norm(theirs):
            loader.skip(name)
    return loader.linear(name, vocab_size, width) if f"{name}.weight" in loader.unused else shared


def width_of(target: Target) -> int:
    """The size of the target's hidden states."""
    ops = target.model.ops
    return int(ops.to_numpy(ops.embed(target.model.embedding, [0])).shape[1])


class HeadParts(NamedTuple):
    """What a format makes of a checkpoint."""

    embedding: Weight
    layer: Layer
    output_norm: Norm | None  # Applied to the layer's output, before both the children and `lm_head` take it.
    lm_head: LmHead
    window: int = 0


class _Output(NamedTuple):
    """Where a node's output lies."""

    matrix: Matrix
    row: int


class _Rows(NamedTuple):
    """One request's rows in a pass through the layer."""

    state: "AutoregressiveState"
    feed: Feed  # Its tokens are the cache's keys.
    tokens: Sequence[int]
    nodes: Sequence[int]  # Those that the last rows stand for.


class AutoregressiveState(DrafterState):
    """The rows of a text: first those in the cache, and then the unread ones, of which it has only the features.

    The prefix cache knows row p by token p + 1, and the first row by both of its tokens. So a cached text of n tokens
    gives another text only n - 1 rows, and the features of row n - 1 would have to come from the target again. A target
    with recurrent states or windows cannot go back by one token. Those features are therefore saved, at the lengths
    from which such a target can go on.
    """

    def __init__(self, head: "AutoregressiveHead", context: DrafterContext) -> None:
        super().__init__(context)
        self._head = head
        self._places: dict[int, int] = {}  # From each node scored in this step to its index among the tentative ones.
        self.outputs: dict[int, _Output] = {}  # Of the same nodes.

        # A request that is back from preemption drafts at once, so its root's row must be unread.
        is_resuming = len(context.text) > context.prompt_length
        most_rows = min(context.reusable, len(context.text) - 1 - is_resuming)
        self._pages = head.cache.open(self._keys(0, most_rows))
        self._length = self._pages.length  # Its rows, with the unread ones.
        self.unread: list[Matrix] = []  # Their features, in pieces.
        if self._length < context.reusable:
            saved = head.saved_features(self._pages).get(tuple(context.text[: self._length + 1]))
            if saved is not None:
                self.unread.append(saved)
                self._length += 1

    def _keys(self, start: int, end: int) -> list[int]:
        text = self.context.text
        keys = list(text[start + 1 : end + 1])
        if keys and not start:
            keys[0] += text[0] * self._head.vocab_size
        return keys

    @property
    def cached_tokens(self) -> int:
        return self._length

    def status(self) -> DrafterStatus:
        unread = self._length - self._pages.length
        return DrafterStatus(self._length, unread - 1, self._head.max_context, is_serial=True, takes_placeholders=True)

    def _text_rows(self, end: int, nodes: Sequence[int]) -> _Rows:
        start = self._pages.length
        feed = Feed(self._pages, self._keys(start, end), chain(end - start), logit_rows=0, hidden_rows=len(nodes))
        return _Rows(self, feed, self.context.text[start + 1 : end + 1], nodes)

    def root_rows(self) -> _Rows:
        """All unread rows. The last is the root's."""
        self._places[ROOT] = self._length - self._pages.length - 1
        return self._text_rows(self._length, [ROOT])

    def guess_rows(self, tree: Tree, wanted: Sequence[int]) -> _Rows | None:
        """The rows of those wanted nodes that lack an output, and whose parents have one."""
        nodes = [node for node in wanted if node not in self.outputs and tree.parents[node] in self.outputs]
        if not nodes:
            return None
        tokens = [tree.tokens[node] for node in nodes]
        parents = tree.pack(nodes, self._places, len(self._pages.parents))
        return _Rows(self, Feed(self._pages, tokens, parents, logit_rows=0, hidden_rows=len(nodes)), tokens, nodes)

    def _drop_guesses(self) -> None:
        """Keeps the rows that the root's pass has read."""
        if self._places:
            self._head.cache.commit(self._pages, range(self._places[ROOT] + 1))
            self.unread = []
            self._places = {}
            self.outputs = {}

    def _read(self, end: int) -> None:
        """Caches the unread rows before `end`."""
        ops, count = self._head.ops, end - self._pages.length
        if count <= 0:
            return
        features, left = ops.concat(self.unread, 0), self._length - end
        self._head.run([self._text_rows(end, [])], self._head.project(ops.take(features, range(count))))
        self._head.cache.commit(self._pages, range(count))
        self.unread = [ops.take(features, range(count, count + left))] if left else []

    def _save(self, length: int, features: Matrix) -> None:
        saved, text = self._head.saved_features(self._pages), tuple(self.context.text[:length])
        saved[text] = features
        saved.move_to_end(text)
        if len(saved) > MOST_SAVED:
            saved.popitem(last=False)

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        assert hidden and isinstance(hidden.state, PagedState)
        self._drop_guesses()
        head, end = self._head, hidden.state.length
        start = end - len(hidden.rows)
        assert start <= self._length, "the target reads every token whose features are missing"
        if self._length < end:
            self.unread.append(head.features(hidden, hidden.rows[self._length - start :]))
            self._length = end
        for length in hidden.state.saves:
            if self._pages.root and start < length <= end:
                self._save(length, head.features(hidden, [hidden.rows[length - 1 - start]]))
            elif length <= start < self.context.prompt_length:  # An earlier turn's, which a later one may go back to.
                saved, text = head.saved_features(self._pages), tuple(self.context.text[:length])
                if text in saved:
                    saved.move_to_end(text)
        # Other requests may be waiting to find this prompt in the cache.
        if start < self.context.prompt_length or self._length - self._pages.length > MOST_UNREAD:
            self._read(min(self._length, len(self.context.text) - 2))

    def close(self) -> None:
        """First caches the unread rows, for a later text that goes on from this one."""
        self._drop_guesses()
        if self._pages.root and self.unread:
            ops, last = self._head.ops, self._length - self._pages.length - 1
            self._save(self._length, ops.take(ops.concat(self.unread, 0), [last]))
            self._read(min(self._length, len(self.context.text) - 1))
        self._head.cache.free(self._pages)


class AutoregressiveHead:
    """A drafter that is its own `Network`. A format supplies `features` and `layer_input`."""

    kind: str
    needs_hidden = HiddenNeed.ALL
    taps: Sequence[int] = ()
    one_shot = False
    trained_vocabulary: TrimmedHead | None = None
    state_bytes = 0
    window = Window()
    sparsity = None

    def __init__(self, loader: Loader, target: Target, parts: HeadParts) -> None:
        loader.finish()
        self.ops = loader.ops
        self._parts = parts
        self.lm_head = parts.lm_head
        self.vocab_size = target.model.vocab_size
        self.max_context = target.model.max_context
        # Told that no text outgrows the window, the stack keeps all pages, and so can go on from any prefix.
        self._stack = Stack(self.ops, [parts.layer], loader.cache_type, parts.window or self.max_context)
        self.cache = self._stack.cache
        self.token_bytes = self._stack.token_bytes
        self.pass_bytes = parts.layer.bytes
        self._saved: WeakKeyDictionary[Page, OrderedDict[tuple[int, ...], Matrix]] = WeakKeyDictionary()

    def features(self, hidden: HiddenStates, rows: Sequence[int]) -> Matrix:
        """What the head reads of these rows of the target's pass."""
        raise NotImplementedError

    def project(self, features: Matrix) -> Matrix:
        """Gives `features` the form of the head's own outputs."""
        return features

    def layer_input(self, embedded: Matrix, previous: Matrix, inputs: PassInputs) -> tuple[Matrix, PassInputs]:
        """Joins each row's token with its projected features, or with its parent's output."""
        raise NotImplementedError

    @property
    def network(self) -> "AutoregressiveHead":
        return self

    def logits(self, hidden: Matrix) -> Matrix:
        return self.lm_head(hidden)

    def open(self, context: DrafterContext) -> AutoregressiveState:
        return AutoregressiveState(self, context)

    def saved_features(self, pages: PagedState) -> OrderedDict[tuple[int, ...], Matrix]:
        """The features of the last token of some texts, oldest first. They are forgotten with the cached prefixes."""
        return self._saved.setdefault(pages.root, OrderedDict()) if pages.root else OrderedDict()

    def _forward(self, tokens: Sequence[int], previous: Matrix, inputs: PassInputs) -> Matrix:
        embedded = self.ops.embed(self._parts.embedding, tokens)
        output, _ = self._stack.run(*self.layer_input(embedded, previous, inputs))
        return output

    def run(self, batch: Sequence[_Rows], previous: Matrix) -> int:
        """One pass through the layer, which gives the states their nodes' outputs. Returns its number of rows."""
        tokens = [token for rows in batch for token in rows.tokens]
        output = self._forward(tokens, previous, self._stack.prepare([rows.feed for rows in batch]))
        nodes = [(rows.state, node) for rows in batch for node in rows.nodes]
        if nodes and self._parts.output_norm is not None:
            output = self.ops.normalize(output, self._parts.output_norm)
        for row, (state, node) in enumerate(nodes):
            state.outputs[node] = _Output(output, row)
        return len(tokens)

    def _gather(self, outputs: Sequence[_Output]) -> Matrix:
        runs = [list(run) for _, run in groupby(outputs, lambda output: id(output.matrix))]
        return self.ops.concat([self.ops.take(run[0].matrix, [output.row for output in run]) for run in runs], 0)

    def score(self, jobs: Sequence[ScoreJob[AutoregressiveState]]) -> DraftPass:
        """A node needs its parent's output, so the layer runs once for each generation among the nodes."""
        counts = []  # The rows of each run.
        if starting := [job.state for job in jobs if job.nodes[0] == ROOT]:
            features = self.ops.concat([piece for state in starting for piece in state.unread], 0)
            counts.append(self.run([state.root_rows() for state in starting], self.project(features)))
        while ready := [(job.tree, rows) for job in jobs if (rows := job.state.guess_rows(job.tree, job.nodes))]:
            parents = [rows.state.outputs[tree.parents[node]] for tree, rows in ready for node in rows.nodes]
            counts.append(self.run([rows for _, rows in ready], self._gather(parents)))
        outputs = self._gather([job.state.outputs[node] for job in jobs for node in job.nodes])
        shortlists = [job.state.context.shortlist for job in jobs]
        logits = apply_head(self, outputs, shortlists, [len(job.nodes) for job in jobs])
        return DraftPass(logits, sum(counts), generations=len(counts))

    @cached_property
    def _probed_head(self) -> tuple[LmHead, float]:
        """A part of the output head, and how many times larger the head is that requests use by default."""
        trained = self.trained_vocabulary
        tokens = trained.kept if trained else np.arange(default_size(self.vocab_size), dtype=np.int32)
        part = tokens[:PROBED_TOKENS]
        return self.lm_head.subset(part), len(tokens) / len(part)

    def probe(self, rows: int, context: int) -> float:
        """Times the whole layer, and a part of the output head."""
        ops = self.ops
        tokens = [row % self.vocab_size for row in range(rows)]  # Equal ones would share their experts.
        head, head_scale = self._probed_head
        state = self.cache.open()
        page = self.cache.extend(state, [0], [-1]).pages  # One page stands in for the whole context.
        start = time.perf_counter()
        inputs = self._stack.lay_out(
            [Span(page * pages_for(context + rows), context, list(chain(rows)), rows)], [state]
        )
        output = self._forward(tokens, ops.embed(self._parts.embedding, tokens), inputs)
        ops.to_numpy(ops.take(output, [0]))  # Waits for a GPU.
        middle = time.perf_counter()
        ops.to_numpy(ops.take(head(output), [0]))
        seconds = middle - start + head_scale * (time.perf_counter() - middle)
        self.cache.free(state)
        return seconds
