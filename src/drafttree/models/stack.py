"""Layers with their cache: hidden states in, hidden states out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from drafttree.backends.ops import PAGE_TOKENS, CacheType, KvShape, KvStore, Matrix, Ops, Span
from drafttree.cache.paged import PagedCache
from drafttree.cache.recurrent import HybridCache
from drafttree.errors import DrafttreeError
from drafttree.models.base import Feed
from drafttree.models.blocks import Attention, Layer, Mamba, PassInputs, Rows
from drafttree.models.rope import Rope

# A pass with more rows is not replayed. Python's time is nothing beside its own, and Ctrl-C can stop it between ops.
MOST_REPLAYED_ROWS = 64
DUMMY_SHAPE = KvShape(1, 1)  # For a model without attention. See `HybridCache`.


class Layers:
    """Runs layers in turn, and drops the rows that are not wanted as early as it can.

    Most rows of a prompt only have to leave their keys and values. The last block that mixes rows drops them, so they
    skip its output projection and the MLP after it.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.blocks = [block for layer in layers for block in layer.blocks]
        self._first_blocks: list[int] = []  # For each layer, the index of its first block.
        count = 0
        for layer in layers:
            self._first_blocks.append(count)
            count += len(layer.blocks)
        self._last_mixing = max((index for index, block in enumerate(self.blocks) if block.mixes_rows), default=0)

    def run(self, x: Matrix, inputs: PassInputs, taps: Sequence[int] = ()) -> tuple[Matrix, list[Matrix]]:
        """The residual stream after the last layer, and as it enters each layer in `taps`.

        `x` is [rows, hidden_size]. Each result has only the rows `inputs.kept_rows`.
        """
        tapped_blocks = [self._first_block(layer) for layer in taps]
        tapped: dict[int, Matrix] = {}
        keep = inputs.kept_rows  # None once x has only those rows.
        for index, block in enumerate(self.blocks):
            if index in tapped_blocks:
                tapped[index] = x if keep is None else inputs.ops.take(x, keep)
            if index == self._last_mixing:
                x = block(x, inputs, keep)
                keep = None
            else:
                x = block(x, inputs, None)
        return x, [tapped[index] for index in tapped_blocks]

    def _first_block(self, layer: int) -> int:
        if not 0 <= layer < len(self._first_blocks):
            raise DrafttreeError(
                f"The model has no layer {layer} to read hidden states from; "
                f"choose layers from 0 to {len(self._first_blocks) - 1}."
            )
        return self._first_blocks[layer]


def kept_rows(feeds: Sequence[Feed]) -> Rows | None:
    """The indices in the pass of each feed's last `kept_rows`, or None if that is every row."""
    kept: list[int] = []
    end = 0
    for feed in feeds:
        end += len(feed.tokens)
        kept += range(end - feed.kept_rows, end)
    return kept if len(kept) < end else None


def _run_layers(
    layers: Layers, store: KvStore, ropes: Sequence[Rope], taps: Sequence[int], drops_rows: bool, ops: Ops, *values: Any
) -> list[Matrix]:
    """`Layers.run`, as `Ops.record` takes it: all that changes from pass to pass is in `values`."""
    x, layout, kept, source_layout, recurrent, *rotations = values
    by_rope = dict(zip(ropes, rotations, strict=True))
    inputs = PassInputs(ops, store, layout, by_rope, kept if drops_rows else None, source_layout, recurrent)
    hidden, tapped = layers.run(x, inputs, taps)
    return [hidden, *tapped]


class Stack:
    """Layers with the cache that their blocks call for. It has no embedding and no output head.

    A pass is `run(x, prepare(feeds))`. States are opened, committed and freed through `cache`.
    """

    def __init__(self, ops: Ops, layers: Sequence[Layer], cache_type: CacheType) -> None:
        self.ops = ops
        self._layers = Layers(layers)
        self._recorded: dict[tuple[tuple[int, ...], bool], Callable[..., Sequence[Matrix]]] = {}
        attentions = [block for block in self._layers.blocks if isinstance(block, Attention)]
        self._ropes = list({block.rope for block in attentions if block.rope is not None})
        shapes = {block.layer: block.kv_shape for block in attentions} or {0: DUMMY_SHAPE}
        assert all(shapes[block.layer] == block.kv_shape for block in attentions), "a cached layer has one shape"
        store = ops.kv_store([shapes[layer] for layer in range(len(shapes))], cache_type)
        self._mixers = [block.mixer for block in self._layers.blocks if isinstance(block, Mamba)]
        self.cache = HybridCache(ops, store, self._mixers) if self._mixers else PagedCache(ops, store)
        self.token_bytes = store.page_bytes // PAGE_TOKENS
        self.state_bytes = self.cache.state_bytes if isinstance(self.cache, HybridCache) else 0

    def run(self, x: Matrix, inputs: PassInputs, taps: Sequence[int] = ()) -> tuple[Matrix, list[Matrix]]:
        """As `Layers.run`. A small pass is recorded once, and replayed from then on."""
        if inputs.rows > MOST_REPLAYED_ROWS:
            return self._layers.run(x, inputs, taps)
        rotations = [inputs.rotations[rope] for rope in self._ropes]
        values = (x, inputs.layout, inputs.kept_rows, inputs.source_layout, inputs.recurrent, *rotations)
        variant = (tuple(taps), inputs.kept_rows is not None)
        if variant not in self._recorded:
            function = partial(_run_layers, self._layers, inputs.store, self._ropes, *variant)
            self._recorded[variant] = self.ops.record(function, len(values))
        hidden, *tapped = self._recorded[variant](*values)
        return hidden, tapped

    def prepare(self, feeds: Sequence[Feed]) -> PassInputs:
        """Gives the feeds' tokens their slots, as tentative nodes, and lays out the pass."""
        return self.lay_out(self.extend(feeds), [feed.state for feed in feeds], kept_rows(feeds))

    def extend(self, feeds: Sequence[Feed]) -> list[Span]:
        """The first half of `prepare`, which takes pages."""
        states: list[Any] = [feed.state for feed in feeds]
        return [self.cache.extend(state, feed.tokens, feed.parents) for state, feed in zip(states, feeds, strict=True)]

    def lay_out(
        self, spans: Sequence[Span], states: Sequence[Any], kept: Rows | None = None, sources: Sequence[Span] = ()
    ) -> PassInputs:
        """The second half. `sources` are the query-only spans of cross-attention, one for each of `spans`."""
        ops = self.ops
        layout = ops.layout(spans)
        rotations = {rope: ops.rotation(layout, rope.frequencies) for rope in self._ropes}
        source_layout = ops.layout(sources) if sources else None
        recurrent = [state.recurrent for state in states] if self._mixers else ()
        return PassInputs(
            ops,
            self.cache.store,
            layout,
            rotations,
            kept,
            source_layout,
            recurrent,
            sum(span.query_rows for span in spans),
        )
