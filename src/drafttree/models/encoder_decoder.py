"""Encoder-decoders. To the engine, their text is the source, the decoder's start token, and the answer."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drafttree.backends.ops import PAGE_TOKENS, Matrix, Norm, Span, Weight
from drafttree.cache.paged import PagedState, pages_for
from drafttree.models.base import Feed, chain
from drafttree.models.blocks import Embedding, Layer, Pass, run_layers
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.loader import Loader


@dataclass(kw_only=True)
class Encoder:
    embedding: Embedding
    layers: Sequence[Layer]  # Their attention borrows layer 0 of the source's pages.
    norm: Norm
    projections: Sequence[Sequence[Weight]]  # To the keys and values of each layer of the decoder.
    hidden_size: int


@dataclass(eq=False)
class SourcedState:
    source: Sequence[int]
    paged: PagedState  # The source's pages, padded to whole ones, and then the decoder's.
    length: int = 0
    parents: list[int] = field(default_factory=list)
    encoded: Matrix = None  # Before the encoder's last norm. None if the source came from the cache.

    @property
    def unread(self) -> int:
        """The first this many tentative nodes belong to the source."""
        return max(0, len(self.source) - self.length)


def as_cached(source: Sequence[int]) -> list[int]:
    """Every key depends on the whole source, so its first token stands for all of it: no mere prefix can match."""
    whole = int.from_bytes(np.array([1, *source], ">u4").tobytes(), "big")
    return [whole, *[0] * (pages_for(len(source)) * PAGE_TOKENS - 1)]


class EncoderDecoder(Decoder):
    """Source tokens are only counted as they are fed. The encoder runs once, when the decoder's first token comes."""

    def __init__(self, loader: Loader, parts: Parts, encoder: Encoder) -> None:
        super().__init__(loader, parts)
        self._encoder = encoder
        self.max_source, self.max_context = parts.max_context, 2 * parts.max_context
        self.state_bytes = PAGE_TOKENS * self.token_bytes
        self._sources: list[int] = []  # The lengths of the pass under way.

    def open(self, text: Sequence[int] = (), prompt: Sequence[int] = ()) -> SourcedState:
        source = prompt[:-1]
        assert source, "an encoder-decoder needs a source"
        padded = as_cached(source)
        known = [*padded, *text[len(source) :]]
        if len(text) < len(source) or self.cache.cached(known) < len(padded):
            return SourcedState(source, self.cache.open())
        paged = self.cache.open(known)
        return SourcedState(source, paged, paged.length - len(padded) + len(source))

    def _encode(self, state: SourcedState) -> None:
        ops, encoder, count, padded = self.ops, self._encoder, len(state.source), as_cached(state.source)
        pages = self.cache.extend(state.paged, padded, chain(len(padded))).pages
        layout = ops.layout([Span(pages, 0, list(chain(count)), count)])
        run = Pass(ops, self.cache.store, layout, sources=ops.layout([Span(pages, count, [], count)]))
        x = state.encoded = run_layers(encoder.layers, encoder.embedding(state.source, run), run)
        for layer, projections in enumerate(encoder.projections):
            keys, values = ops.linears(x, projections, encoder.norm)
            ops.attend(None, keys, values, None, run.store, layout, layer, 1.0)
        self.cache.commit(state.paged, range(len(padded)))

    def source_features(self, state: SourcedState) -> Matrix:
        encoded, norm = state.encoded, self._encoder.norm
        return encoded if encoded is None or norm is None else self.ops.normalize(encoded, norm)

    def hidden(self, feeds: Sequence[Feed]) -> Matrix:
        own, self._sources = [], []
        for feed in feeds:
            state = feed.state
            assert isinstance(state, SourcedState)
            skipped = max(0, state.unread - len(state.parents))
            state.parents.extend(feed.parents)
            if tokens := feed.tokens[skipped:]:
                if not state.paged.length:
                    self._encode(state)
                own.append(
                    Feed(state.paged, tokens, [p - state.unread for p in feed.parents[skipped:]], feed.kept_rows)
                )
                self._sources.append(len(state.source))
        return super().hidden(own) if own else self.ops.from_numpy(np.zeros((0, self._encoder.hidden_size), np.float32))

    def _begin(self, spans: Sequence[Span], states: Sequence[Any]) -> Pass:
        own, sources = [], []
        for span, length in zip(spans, self._sources, strict=True):
            count = pages_for(length)
            sources.append(Span(span.pages[:count], length, [], span.query_rows))
            own.append(span._replace(pages=span.pages[count:], committed=span.committed - count * PAGE_TOKENS))
        return dataclasses.replace(super()._begin(own, states), sources=self.ops.layout(sources))

    def _begin_probe(self, span: Span, state: Any) -> Pass:
        self._sources = [1]
        return self._begin([span._replace(pages=span.pages * 2, committed=span.committed + PAGE_TOKENS)], [state])

    def commit(self, state: SourcedState, path: Sequence[int]) -> None:
        self.cache.commit(state.paged, [node - state.unread for node in path if node >= state.unread])
        state.length, state.parents = state.length + len(path), []

    def free(self, state: SourcedState) -> None:
        self.cache.free(state.paged)
