"""Runs a stack of blocks over a paged cache."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from drafttree.backends.ops import PAGE_TOKENS, Matrix, Norm, Span, Weight
from drafttree.cache.paged import Paged, PagedCache, pages_for
from drafttree.models.base import Feed, Output, Verifies, chain, finish_pass
from drafttree.models.blocks import Attention, Embedding, Layer, Pass, run_layers
from drafttree.models.loader import Loader, SizedWeight

PROBE_BYTES = 32 << 20  # Enough weights to time, in about a millisecond.


@dataclass(kw_only=True)
class Parts:
    """What a family makes of a checkpoint."""

    vocab_size: int
    max_context: int
    embedding: Embedding
    layers: Sequence[Layer]
    norm: Norm
    unembedding: SizedWeight
    kv_heads: int
    head_size: int
    frequencies: Sequence[float] = ()  # Of RoPE, if it is used.
    projection: Weight = None  # Between the last norm and the head.


class Decoder(Paged):
    verifies: Verifies = "trees"
    max_source = state_bytes = 0

    def __init__(self, loader: Loader, parts: Parts) -> None:
        loader.finish()
        self.ops, self.parts = loader.ops, parts
        self.vocab_size, self.max_context = parts.vocab_size, parts.max_context
        self.head, self.norm = parts.unembedding.weight, parts.norm if parts.projection is None else None
        self.embedding = parts.embedding.tokens
        self.pass_bytes = parts.unembedding.bytes + sum(layer.bytes for layer in parts.layers)
        self.pass_weights = parts.unembedding.weights + sum(layer.weights for layer in parts.layers)
        self.blocks = [block for layer in parts.layers for block in layer.blocks]
        cached = 1 + max((block.layer for block in self.blocks if isinstance(block, Attention)), default=0)
        self.cache = PagedCache(self.ops, self.ops.cache(cached, parts.kv_heads, parts.head_size, loader.half))
        self.token_bytes: int = self.cache.store.page_bytes // PAGE_TOKENS
        self._probed_layers = 0

    def forward(self, feeds: Sequence[Feed], taps: Sequence[int] = ()) -> Output:
        return finish_pass(self, feeds, self.hidden(feeds))

    def logits(self, hidden: Matrix) -> Matrix:
        return self.ops.linear(hidden, self.head, self.norm)

    def features(self, hidden: Matrix) -> Matrix:
        """What the head reads, and so what a trained drafter does."""
        return hidden if self.norm is None else self.ops.normalize(hidden, self.norm)

    def source_features(self, state: Any) -> Matrix:
        """The encoder's output, if it has run for this state."""
        return None

    def hidden(self, feeds: Sequence[Feed]) -> Matrix:
        states: list[Any] = [feed.state for feed in feeds]
        spans = [self.cache.extend(state, feed.tokens, feed.parents) for state, feed in zip(states, feeds, strict=True)]
        tokens: list[int] = []
        scored: list[int] = []
        for feed in feeds:
            tokens += feed.tokens
            scored += range(len(tokens) - feed.kept_rows, len(tokens))
        parts, run = self.parts, self._begin(spans, states)
        x = run_layers(parts.layers, parts.embedding(tokens, run), run, scored if len(scored) < len(tokens) else None)
        return x if parts.projection is None else self.ops.linear(x, parts.projection, parts.norm)

    def _begin(self, spans: Sequence[Span], states: Sequence[Any]) -> Pass:
        layout, frequencies = self.ops.layout(spans), self.parts.frequencies
        return Pass(self.ops, self.cache.store, layout, self.ops.rotation(layout, frequencies) if frequencies else None)

    def _begin_probe(self, span: Span, state: Any) -> Pass:
        return self._begin([span], [state])

    def probe(self, rows: int, context: int) -> float:
        """Each call times the next few layers, so that their weights come from memory as in a real pass."""
        every, layers = self.parts.layers, list[Layer]()
        while len(layers) < len(every) and sum(layer.bytes for layer in layers) <= PROBE_BYTES:
            layers.append(every[self._probed_layers % len(every)])
            self._probed_layers += 1
        state = self.cache.open()
        page = self.cache.extend(state, [0], [-1]).pages  # One page stands in for the whole context.
        start = time.perf_counter()
        run = self._begin_probe(Span(page * pages_for(context + rows), context, list(chain(rows)), rows), state)
        self.ops.to_numpy(run_layers(layers, self.parts.embedding([0] * rows, run), run))
        seconds = time.perf_counter() - start
        self.cache.free(state)
        return seconds * self.pass_bytes / sum(layer.bytes for layer in layers)
