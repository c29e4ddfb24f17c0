"""DFlash, DSpark and DFlash 2: heads that guess a block of tokens in one pass.

The block is the anchor, which is the tree's root, and then masks. Its pass gives a hidden state for each depth, whose
logits serve every node of that depth. DSpark and DFlash 2 then correct those logits for each node's own token.
"""

import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import PAGE_TOKENS, Floats, Ids, LogitParams, Matrix, Row, Span
from drafttree.cache.paged import pages_for
from drafttree.cache.window import WindowTable
from drafttree.drafters.base import DrafterContext, DrafterState, DrafterStatus, DraftPass, ScoreJob
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.published.base import Target, read_draft_tokens
from drafttree.drafters.published.dflash_formats import DFlashConfig, read_dflash_config, with_qwen3_tensors
from drafttree.drafters.published.dflash_layers import BlockLayers
from drafttree.drafters.published.dflash_tables import (
    MarkovLmHead,
    load_embedding,
    load_head,
    load_selector,
)
from drafttree.drafters.trim import TrimmedHead, default_size
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.base import chain
from drafttree.models.families.llama import Llama
from drafttree.models.lm_head import LmHead
from drafttree.models.loader import Loader
from drafttree.tree import ROOT

# The output head is applied to this many depths when a node first needs one of them. Reading its weights takes about as
# long as the arithmetic of so many rows, so they cost little more than one.
DEPTHS_TOGETHER = 8
MOST_PENDING = 32  # While the head is idle, it makes keys and values for this many tokens at once.
# The vocabulary's maps are no weights. DSpark's confidence head rates a depth, and a tree needs each child rated.
IGNORED = r"^(d2t|t2d)$|^confidence_head\.|^verifier_(norm|lm_head)\.|rotary_emb"


class Piece(NamedTuple):
    """The logits of some tokens at a run of depths, before any correction."""

    ids: Ids | None  # None is the whole vocabulary.
    head: LmHead
    logits: Matrix
    offset: int  # Depth d is row offset + d.


class Candidates(NamedTuple):
    """DFlash 2's top tokens at one depth."""

    ids: Ids
    logits: Floats
    codes: Floats  # [candidates, rank]: successors[id] * projection(hidden).


@dataclass
class FilledBlock:
    """What one request's pass gave in this step, and what has been made of that so far."""

    hidden: Matrix  # Of the whole pass, after the final norm.
    offset: int  # Depth d is row offset + d.
    runs: dict[int, list[Piece]] = field(default_factory=dict)  # By depth // DEPTHS_TOGETHER.
    candidates: dict[int, Candidates] = field(default_factory=dict)  # By depth.


class DFlashState(DrafterState):
    """Keys and values made from the target's states. The newest states wait until a pass needs them."""

    def __init__(self, drafter: "DFlash", context: DrafterContext) -> None:
        super().__init__(context)
        self._drafter = drafter
        self.pages = drafter.cache.open(context.text[: context.reusable])
        self._cached_tokens = self.pages.length
        self.pending_tokens: list[int] = []
        self.pending_taps: list[Matrix] = []
        self.block: FilledBlock | None = None

    @property
    def cached_tokens(self) -> int:
        return self._cached_tokens

    def status(self) -> DrafterStatus:
        return DrafterStatus(len(self.context.text), max_scored_depth=self._drafter.depth)

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        assert hidden
        self.block = None
        start, end = self.pages.length + len(self.pending_tokens), hidden.state.length
        if tokens := self.context.text[start:end]:  # The target may be reading again what only we had cached.
            self.pending_tokens += tokens
            self.pending_taps.append(self._drafter.join_taps(hidden, hidden.rows[start - end :][: len(tokens)]))
        # Other requests may be about to start with the same prompt.
        if start < self.context.prompt_length or len(self.pending_tokens) >= MOST_PENDING:
            self._drafter.remember([self])

    def close(self) -> None:
        self._drafter.remember([self])  # For the next turn.
        self._drafter.cache.free(self.pages)


class DFlash:
    """It is its own `Network`."""

    kind = "dflash"
    needs_hidden = HiddenNeed.ALL
    one_shot = True
    trained_vocabulary: TrimmedHead | None = None
    sparsity = None

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self.config = config = read_dflash_config(checkpoint.config)
        family = Llama(config.layers)
        _check_target(checkpoint, config, family, target)
        checkpoint = with_qwen3_tensors(checkpoint, config, family.heads.head_size)
        model = target.model
        self.ops = ops = model.ops
        self.vocab_size = model.vocab_size
        self.max_context = model.max_context
        self.depth = config.block_size - config.first_row
        self.taps: Sequence[int] = sorted({layer for layer in config.taps if layer < len(model.parts.layers)})

        format = "int8" if "int8" in ops.formats else None
        loader = Loader(checkpoint, ops, format, "", IGNORED, None, model.max_context)
        size = family.hidden_size
        self._layers = BlockLayers(loader, config, family)
        self._norm = loader.rms_norm("norm", size, family.epsilon, config.logit_scale)
        self.pass_bytes = loader.loaded_bytes
        self._embedding, self._mask = load_embedding(loader, config, model.embedding, self.vocab_size, size)

        ids = read_draft_tokens(checkpoint, self.vocab_size)
        self._ids = None if ids is None else np.sort(ids)
        self._head = load_head(loader, config, model.lm_head.weight, ids, self.vocab_size, size)
        self.lm_head = self._head if ids is None else None  # A reduced vocabulary is not trimmed any further.
        scored_tokens = default_size(self.vocab_size) if ids is None else len(ids)  # As `auto` has it.
        self.pass_bytes += model.parts.unembedding.bytes * scored_tokens // self.vocab_size

        rank = config.markov_rank
        self._w1 = loader.linear("markov_head.markov_w1", self.vocab_size, rank) if rank else None
        self._selector = load_selector(loader, config, self.vocab_size, size) if config.selector_rank else None
        loader.finish()

        stack = self._layers.stack
        self.cache = stack.cache
        self.token_bytes = stack.token_bytes
        self.state_bytes = pages_for(config.block_size) * PAGE_TOKENS * stack.token_bytes
        self.window = stack.window
        self._probed_layers = itertools.cycle(self._layers.layers)

    @property
    def network(self) -> "DFlash":
        return self

    def logits(self, hidden: Matrix) -> Matrix:
        return self._head(hidden)

    def open(self, context: DrafterContext) -> DFlashState:
        return DFlashState(self, context)

    def join_taps(self, hidden: HiddenStates, rows: Sequence[int]) -> Matrix:
        """These rows of the target's pass, as `fc` takes them."""
        entering = dict(zip(self.taps, hidden.taps, strict=True))
        return self.ops.concat([self.ops.take(entering.get(layer, hidden.last), rows) for layer in self.config.taps], 1)

    def remember(self, states: Sequence[DFlashState]) -> None:
        """Turns the pending states of all these requests into keys and values, in one pass."""
        if behind := [state for state in states if state.pending_tokens]:
            taps = self.ops.concat([matrix for state in behind for matrix in state.pending_taps], 0)
            self._layers.remember([state.pages for state in behind], [state.pending_tokens for state in behind], taps)
        for state in behind:
            state.pending_tokens = []
            state.pending_taps = []

    def score(self, jobs: Sequence[ScoreJob[DFlashState]]) -> DraftPass:
        """Only a step's first call runs the layers. It counts a block as one row, as `probe` does."""
        first_calls = [job for job in jobs if job.state.block is None]
        if first_calls:
            self._fill([job.state for job in first_calls], [job.tree.tokens[ROOT] for job in first_calls])

        asked: defaultdict[int, dict[DFlashState, list[int]]] = defaultdict(dict)  # The nodes, by run of depths.
        for job in jobs:
            for node in job.nodes:
                asked[job.tree.depth(node) // DEPTHS_TOGETHER].setdefault(job.state, []).append(node)
        trees = {job.state: job.tree for job in jobs}
        rows: dict[tuple[DFlashState, int], Row] = {}
        for run, nodes_by_state in asked.items():
            self._apply_head(list(nodes_by_state), run)
            for state, nodes in nodes_by_state.items():
                tree = trees[state]
                logits = self._correct(state, run, [tree.depth(n) for n in nodes], [tree.tokens[n] for n in nodes])
                rows.update({(state, node): Row(logits, number) for number, node in enumerate(nodes)})
        return DraftPass([[rows[job.state, node] for node in job.nodes] for job in jobs], rows=len(first_calls))

    def _embed(self, anchors: Sequence[int]) -> Matrix:
        """Each anchor, followed by its masks."""
        ops, config = self.ops, self.config
        table = np.vstack([ops.to_numpy(ops.embed(self._embedding, anchors)), self._mask])
        rows = [row for anchor in range(len(anchors)) for row in (anchor, *[-1] * (config.block_size - 1))]
        return ops.from_numpy(table[rows] * np.float32(config.embedding_scale))

    def _fill(self, states: Sequence[DFlashState], anchors: Sequence[int]) -> None:
        self.remember(states)
        filled = self._layers.fill([state.pages for state in states], self._embed(anchors))
        hidden = self.ops.normalize(filled, self._norm)
        for index, state in enumerate(states):
            state.block = FilledBlock(hidden, index * self.config.block_size + self.config.first_row)

    def _apply_head(self, states: Sequence[DFlashState], run: int) -> None:
        """Gives these blocks the logits of a run of depths, if they lack them. Those with one head share its pass."""
        ops = self.ops
        depths = range(run * DEPTHS_TOGETHER, min((run + 1) * DEPTHS_TOGETHER, self.depth))
        groups: defaultdict[TrimmedHead | None, list[DFlashState]] = defaultdict(list)
        for state in states:
            if run not in _block(state).runs:
                groups[state.context.shortlist.head if state.context.shortlist else None].append(state)

        for trimmed, members in groups.items():
            ids, head = (trimmed.kept, trimmed.trimmed) if trimmed else (self._ids, self._head)
            blocks = [_block(state) for state in members]
            inputs = [ops.take(block.hidden, [block.offset + depth for depth in depths]) for block in blocks]
            shared = head(ops.concat(inputs, 0))
            for index, state in enumerate(members):
                parts = state.context.shortlist.parts() if trimmed and state.context.shortlist else []
                blocks[index].runs[run] = [
                    Piece(ids, head, shared, index * len(depths) - depths.start),
                    *(Piece(own_ids, part, part(inputs[index]), -depths.start) for own_ids, part in parts),
                ]

    def _correct(self, state: DFlashState, run: int, depths: Sequence[int], tokens: Sequence[int]) -> Matrix:
        """The logits after nodes that have these depths and tokens."""
        block = _block(state)
        if self._selector is None:
            previous = None if self._w1 is None else self.ops.embed(self._w1, tokens)
            return self._join(block.runs[run], depths, previous)

        ops = self.ops
        if new := sorted(set(depths) - block.candidates.keys()):
            block.candidates.update(zip(new, self._choose_candidates(block, run, new), strict=True))
        predecessors = ops.to_numpy(ops.embed(self._selector.predecessors, tokens))
        pieces = []
        for row, depth in enumerate(depths):
            ids, logits, codes = block.candidates[depth]
            pieces.append((row, ids, ops.from_numpy((logits + np.einsum("kr,r->k", codes, predecessors[row]))[None])))
        return ops.scatter_logits(len(depths), self.vocab_size, pieces)

    def _join(self, pieces: Sequence[Piece], depths: Sequence[int], previous: Matrix | None = None) -> Matrix:
        """Whole rows of logits for these depths. Given w1 of each row's `previous` token, it adds DSpark's bias."""
        ops, placed = self.ops, []
        for ids, head, run_logits, offset in pieces:
            logits = ops.take(run_logits, [offset + depth for depth in depths])
            if previous is not None:
                assert isinstance(head, MarkovLmHead) and head.w2 is not None
                logits = ops.linear(previous, head.w2, None, logits)
            if ids is None:
                return logits
            placed.append((0, ids, logits))
        return ops.scatter_logits(len(depths), self.vocab_size, placed)

    def _choose_candidates(self, block: FilledBlock, run: int, depths: Sequence[int]) -> list[Candidates]:
        assert self._selector is not None
        ops, selector = self.ops, self._selector
        logits, rule = self._join(block.runs[run], depths), LogitParams(self.vocab_size, temperature=0.0)
        ranked = ops.ranks([(Row(logits, row), rule, 0) for row in range(len(depths))], self.config.selector_top_k)
        hidden = ops.take(block.hidden, [block.offset + depth for depth in depths])
        found = []
        for (tokens, scores), projected in zip(
            ranked, ops.to_numpy(ops.linear(hidden, selector.projection)), strict=True
        ):
            order = np.argsort(tokens)
            ids = np.array(tokens, np.int32)[order]
            codes = ops.to_numpy(ops.embed(selector.successors, ids.tolist())) * projected
            found.append(Candidates(ids, np.array(scores, np.float32)[order], codes))
        return found

    def probe(self, rows: int, context: int) -> float:
        """Times `rows` blocks in one layer, and scales that up by the size of all weights that a pass reads."""
        size, layer = self.config.block_size, next(self._probed_layers)  # Another each time, so it comes from memory.
        state = self.cache.open()
        page = self.cache.extend(state, [0], [-1]).pages  # One page stands in for every context.
        pages = pages_for(context + size)
        stretched = copy.copy(state)
        stretched.window = WindowTable(state.window.pages * pages)
        x = self._embed([0] * rows)
        start = time.perf_counter()
        inputs = self._layers.lay_out([Span(page * pages, context, list(chain(size)), size)] * rows, [stretched] * rows)
        self.ops.to_numpy(layer(x, inputs))  # Waits for a GPU.
        seconds = time.perf_counter() - start
        self.cache.free(state)
        return seconds * self.pass_bytes / layer.bytes


def _block(state: DFlashState) -> FilledBlock:
    assert state.block is not None
    return state.block


def _check_target(checkpoint: Checkpoint, config: DFlashConfig, family: Llama, target: Target) -> None:
    model = target.model
    layers = len(model.parts.layers)
    width = model.ops.to_numpy(model.ops.embed(model.embedding, [0])).shape[1]
    if model.max_source or model.parts.projection is not None:
        difference = "is of an architecture that such heads do not read"
    elif width != family.hidden_size:
        difference = f"has a hidden size of {width}, not {family.hidden_size}"
    elif model.vocab_size != family.vocab_size:
        difference = f"has {model.vocab_size} tokens, not {family.vocab_size}"
    elif config.target_layers not in (None, layers):
        difference = f"has {layers} layers, not {config.target_layers}"
    elif max(config.taps) > layers:
        difference = f"has {layers} layers, where the head reads {max(config.taps)} deep"
    else:
        return
    raise DrafttreeError(
        f"The head {checkpoint.name} was trained for another model: {target.checkpoint.name} {difference}; "
        "use a head that was trained for it."
    )
