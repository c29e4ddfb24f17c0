"""Layers with their cache: hidden states in, hidden states out."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from drafttree.backends.ops import PAGE_TOKENS, CacheType, KvShape, Matrix, Ops, Span
from drafttree.cache.paged import PagedCache
from drafttree.cache.recurrent import HybridCache
from drafttree.cache.window import WindowPages
from drafttree.errors import DrafttreeError
from drafttree.models.base import Feed, Window
from drafttree.models.blocks import Attention, Layer, PassInputs, Rows, Scan

# A pass with more rows is not replayed. Python's time is nothing beside its own, and Ctrl-C can stop it between ops.
MOST_REPLAYED_ROWS = 64
DUMMY_SHAPE = KvShape(1, 1)  # For a model without full attention, whose pages only spell its cached prefixes.


class Layers:
    """Runs layers in turn, and drops the rows that are not wanted as early as it can.

    Most rows of a prompt only have to leave their keys and values. The last block that mixes rows drops them, so they
    skip its output projection and all blocks after it.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.blocks = [block for layer in layers for block in layer.blocks]
        self._first_blocks: list[int] = []  # For each layer, the index of its first block.
        count = 0
        for layer in layers:
            self._first_blocks.append(count)
            count += len(layer.blocks)
        self._last_mixing = max((index for index, block in enumerate(self.blocks) if block.mixes_rows), default=0)
        self.attends_after_drop = any(isinstance(block, Attention) for block in self.blocks[self._last_mixing + 1 :])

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
                if keep is not None:
                    taken = [inputs.ops.take(matrix, keep) for matrix in inputs.token_inputs]
                    inputs = (inputs.kept or inputs)._replace(token_inputs=taken)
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


def _changing(inputs: PassInputs) -> list[Any]:
    """All of a pass's inputs that change from pass to pass."""
    own = [inputs.layout, inputs.window_layout, inputs.source_layout, inputs.recurrent, inputs.kept_rows]
    return [*own, *inputs.rotations.values(), *inputs.token_inputs, *(_changing(inputs.kept) if inputs.kept else ())]


def _refilled(inputs: PassInputs, ops: Ops, values: Iterator[Any]) -> PassInputs:
    """Inputs of the same form, with other values in the order of `_changing`."""
    layout, window_layout, source_layout, recurrent, kept = (next(values) for _ in range(5))
    return inputs._replace(
        ops=ops,
        layout=layout,
        window_layout=window_layout,
        source_layout=source_layout,
        recurrent=recurrent,
        kept_rows=None if inputs.kept_rows is None else kept,
        rotations={rope: next(values) for rope in inputs.rotations},
        token_inputs=[next(values) for _ in inputs.token_inputs],
        kept=inputs.kept and _refilled(inputs.kept, ops, values),
    )


def _run_layers(
    layers: Layers, form: PassInputs, taps: Sequence[int], ops: Ops, x: Matrix, *values: Any
) -> list[Matrix]:
    """`Layers.run`, as `Ops.record` takes it."""
    hidden, tapped = layers.run(x, _refilled(form, ops, iter(values)), taps)
    return [hidden, *tapped]


def _place(attentions: Sequence[Attention], is_windowed: bool) -> list[KvShape]:
    """Gives these blocks their places in one store, and returns the shapes of its layers."""
    shapes = {block.layer: block.kv_shape for block in attentions}
    assert all(shapes[block.layer] == block.kv_shape for block in attentions), "a cached layer has one shape"
    layers = sorted(shapes)
    for block in attentions:
        block.place = is_windowed, layers.index(block.layer)
    return [shapes[layer] for layer in layers]


class Stack:
    """Layers with the cache that their blocks call for. It has no embedding and no output head.

    A pass is `run(x, prepare(feeds))`. States are opened, committed and freed through `cache`.
    """

    def __init__(self, ops: Ops, layers: Sequence[Layer], cache_type: CacheType, max_context: int = 2**30) -> None:
        self.ops = ops
        self._layers = Layers(layers)
        self._recorded: dict[tuple[tuple[int, ...], bool], Callable[..., Sequence[Matrix]]] = {}
        attentions = [block for block in self._layers.blocks if isinstance(block, Attention)]
        self._angles = {block.rope: block.rope.angles(max_context) for block in attentions if block.rope is not None}
        self._mixers = [block.mixer for block in self._layers.blocks if isinstance(block, Scan)]

        sliding = [block for block in attentions if 0 < block.options.window < max_context]
        full = [block for block in attentions if not 0 < block.options.window < max_context]
        store = ops.kv_store(_place(full, False) or [DUMMY_SHAPE], cache_type)
        windows = None
        self.window = Window()
        if sliding:
            window_store = ops.kv_store(_place(sliding, True), cache_type)
            windows = WindowPages(ops, window_store, max(block.options.window for block in sliding))
            self.window = Window(windows.window, window_store.page_bytes // PAGE_TOKENS)
        self.cache = HybridCache(ops, store, self._mixers, windows) if self._mixers else PagedCache(ops, store, windows)
        self.token_bytes = store.page_bytes // PAGE_TOKENS + self.window.token_bytes
        self.state_bytes = self.cache.state_bytes if isinstance(self.cache, HybridCache) else 0

    def run(self, x: Matrix, inputs: PassInputs, taps: Sequence[int] = ()) -> tuple[Matrix, list[Matrix]]:
        """As `Layers.run`. A small pass is recorded once, and replayed from then on."""
        if inputs.rows > max(self.ops.limits.buckets, default=MOST_REPLAYED_ROWS):
            return self._layers.run(x, inputs, taps)
        values = [x, *_changing(inputs)]
        variant = (tuple(taps), inputs.kept_rows is not None)
        if variant not in self._recorded:
            form = _refilled(inputs, self.ops, repeat(()))  # It keeps nothing of this pass alive.
            self._recorded[variant] = self.ops.record(partial(_run_layers, self._layers, form, taps), len(values))
        hidden, *tapped = self._recorded[variant](*values)
        return hidden, tapped

    def prepare(self, feeds: Sequence[Feed]) -> PassInputs:
        """Gives the feeds' tokens their slots, as tentative nodes, and lays out the pass."""
        spans, states = self.extend(feeds), [feed.state for feed in feeds]
        inputs = self.lay_out(spans, states, kept_rows(feeds))
        if inputs.kept_rows is None or not self._layers.attends_after_drop:
            return inputs
        kept_spans = [span._replace(query_rows=feed.kept_rows) for span, feed in zip(spans, feeds, strict=True)]
        return inputs._replace(kept=self.lay_out(kept_spans, states))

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
        inputs = PassInputs(
            ops,
            self.cache.store,
            layout,
            {rope: ops.rotation(layout, angles) for rope, angles in self._angles.items()},
            kept,
            source_layout=ops.layout(sources) if sources else None,
            recurrent=[state.recurrent for state in states] if self._mixers else (),
            rows=sum(span.query_rows for span in spans),
        )
        if not self.cache.windows:
            return inputs
        in_window = [span._replace(pages=state.window.pages) for span, state in zip(spans, states, strict=True)]
        return inputs._replace(window_store=self.cache.windows.store, window_layout=ops.layout(in_window))
