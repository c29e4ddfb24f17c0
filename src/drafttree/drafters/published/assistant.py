"""Gemma 4's assistants: a few Gemma 4 layers without keys or values, which attend to the target's own cache.

A node's input is its token's embedding and its parent's state. The root's parent is the target, at the last position
that it has read. Every node has the root's position and sees only the committed text, so a tree needs no mask.
"""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from drafttree.backends.ops import LogitParams, Matrix, Ops, Row, Span
from drafttree.cache.paged import pages_for
from drafttree.drafters.base import DrafterContext, DrafterStatus, DraftPass, ScoreJob, apply_head
from drafttree.drafters.heads.base import HeadState
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.published.assistant_formats import read_assistant
from drafttree.drafters.published.base import Target
from drafttree.drafters.published.clusters import ClusteredHead
from drafttree.drafters.trim import TrimmedHead, default_size
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.base import NoPages, PrefixCache, Window
from drafttree.models.blocks import Attention, PassInputs
from drafttree.models.decoder import Decoder
from drafttree.models.lm_head import LmHead
from drafttree.params import MAX_DEPTH
from drafttree.tree import ROOT


class CachedText(NamedTuple):
    """Where the target keeps one request's keys and values."""

    length: int
    pages: list[int]
    window_pages: list[int]


class AssistantState(HeadState):
    """It has no cache: only the target's last hidden state, and the states of this step's nodes."""

    text: CachedText

    def __init__(self, target: Decoder, context: DrafterContext) -> None:
        super().__init__(target, context)
        self.outputs: dict[int, Matrix] = {}  # By node: [1, the target's hidden_size], for its children.

    def status(self) -> DrafterStatus:
        return DrafterStatus(len(self.context.text), max_scored_depth=MAX_DEPTH, is_serial=True)

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        assert hidden
        super().commit(path, hidden)
        state: Any = hidden.state
        self.text = CachedText(state.length, state.pages, state.window.pages)
        self.outputs = {}


def _generations(job: ScoreJob[AssistantState]) -> list[list[int]]:
    """A job's nodes, in groups that can run together: each node is in the group after that of its parent."""
    groups: list[list[int]] = []
    numbers: dict[int, int] = {}
    for node in job.nodes:
        numbers[node] = numbers.get(job.tree.parents[node], -1) + 1
        if numbers[node] == len(groups):
            groups.append([])
        groups[numbers[node]].append(node)
    return groups


class Assistant:
    """It is its own `Network`. With a clustered head it has no `lm_head` to trim, since it needs none."""

    kind = "assistant"
    needs_hidden = HiddenNeed.LAST
    taps: Sequence[int] = ()
    one_shot = False
    trained_vocabulary: TrimmedHead | None = None
    token_bytes = state_bytes = 0
    window = Window()
    sparsity = None

    def __init__(self, checkpoint: Checkpoint, target: Target, quantize: bool = True) -> None:
        self._target = model = target.model
        self.ops = model.ops
        self.vocab_size = model.vocab_size
        self.max_context = model.max_context
        self.cache: PrefixCache = NoPages()
        format = "int8" if quantize and "int8" in self.ops.formats else None
        self._parts = parts = read_assistant(checkpoint, target, format)
        self.pass_bytes = parts.bytes
        self.lm_head = parts.head if isinstance(parts.head, LmHead) else None

        attentions = [block for block in parts.blocks if isinstance(block, Attention)]
        self._angles = {block.rope: block.rope.angles(model.max_context) for block in attentions if block.rope}
        # A window ends at the last committed token, and the target's own would end one later.
        model.keep_window(1 + max(block.options.window for block in attentions))
        self._run_recorded = self.ops.record(self._run_layers, 3 + len(self._angles))

    @property
    def network(self) -> "Assistant":
        return self

    def logits(self, hidden: Matrix) -> Matrix:
        return self._parts.head(hidden)

    def open(self, context: DrafterContext) -> AssistantState:
        return AssistantState(self._target, context)

    def _run_layers(self, ops: Ops, joined: Matrix, layout: Any, window_layout: Any, *rotations: Any) -> list[Matrix]:
        """The normed outputs, and what the rows' children take as their parents' states."""
        parts, cache = self._parts, self._target.cache
        inputs = PassInputs(
            ops,
            cache.store,
            layout,
            dict(zip(self._angles, rotations, strict=True)),
            window_store=cache.windows.store if cache.windows else None,
            window_layout=window_layout,
        )
        x = ops.linear(joined, parts.pre_projection)
        for block in parts.blocks:
            x = block(x, inputs, None)
        normed = ops.normalize(x, parts.norm)
        return [normed, ops.linear(normed, parts.post_projection)]

    def _run(self, texts: Sequence[tuple[CachedText, int]], tokens: Sequence[int], parents: Matrix) -> Sequence[Matrix]:
        """One pass, in which each text has this number of rows."""
        ops, target = self.ops, self._target
        layout = window_layout = ops.layout([Span(text.pages, text.length, [], rows) for text, rows in texts])
        if target.cache.windows:
            window_layout = ops.layout([Span(text.window_pages, text.length, [], rows) for text, rows in texts])
        # Children of the text's end have the root's position. Nothing is written to their slots.
        at_root = ops.layout(
            [Span([0] * pages_for(text.length + rows), text.length, [-1] * rows, rows) for text, rows in texts]
        )
        rotations = [ops.rotation(at_root, angles) for angles in self._angles.values()]
        embedded = target.parts.embedding(tokens, PassInputs(ops, target.cache.store, at_root, {}))
        return self._run_recorded(ops.concat([embedded, parents], 1), layout, window_layout, *rotations)

    def score(self, jobs: Sequence[ScoreJob[AssistantState]]) -> DraftPass:
        """A call may hold a node with its parent, so the layers run once for each generation. The head runs once."""
        ops = self.ops
        generations = [(job, _generations(job)) for job in jobs]
        normed: list[Matrix] = []
        order: dict[tuple[AssistantState, int], int] = {}  # Each node's row among all of `normed`.
        for number in range(max(len(groups) for _, groups in generations)):
            ready = [(job, groups[number]) for job, groups in generations if number < len(groups)]
            rows = [(job.state, job.tree, node) for job, nodes in ready for node in nodes]
            parents = [
                state.features if node == ROOT else state.outputs[tree.parents[node]] for state, tree, node in rows
            ]
            hidden, outputs = self._run(
                [(job.state.text, len(nodes)) for job, nodes in ready],
                [tree.tokens[node] for _, tree, node in rows],
                ops.concat(parents, 0),
            )
            normed.append(hidden)
            for row, (state, _, node) in enumerate(rows):
                state.outputs[node] = ops.take(outputs, [row])
                order[state, node] = len(order)
        hidden = ops.take(ops.concat(normed, 0), [order[job.state, node] for job in jobs for node in job.nodes])
        shortlists = [job.state.context.shortlist for job in jobs]
        logits = apply_head(self, hidden, shortlists, [len(job.nodes) for job in jobs])
        return DraftPass(logits, rows=len(order), generations=len(normed))

    @cached_property
    def _probed_head(self) -> LmHead | ClusteredHead:
        """A head of the size that `auto` uses."""
        if self.lm_head is None:
            return self._parts.head
        return self.lm_head.subset(np.arange(default_size(self.vocab_size), dtype=np.int32))

    def probe(self, rows: int, context: int) -> float:
        """Times a whole pass. The target's first page stands in for the context, and is only read."""
        ops, cache, head = self.ops, self._target.cache, self._probed_head
        for store in (cache.store, *([cache.windows.store] if cache.windows else ())):
            ops.grow(store, 1)
        pages = [0] * pages_for(context + 1)
        tokens = [row % self.vocab_size for row in range(rows)]
        start = time.perf_counter()
        parents = ops.embed(self._target.embedding, tokens)
        hidden, _ = self._run([(CachedText(context + 1, pages, pages), rows)], tokens, parents)
        ops.rank(Row(head(hidden), 0), LogitParams(self.vocab_size, temperature=0.0), 0, 1)  # Waits for a GPU.
        return time.perf_counter() - start
