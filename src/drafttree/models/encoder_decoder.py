"""Encoder-decoders. To the engine, their text is the source, the decoder's start token, and the answer.

One page table serves both sides. Its first pages hold the source's cross-attention keys and values, padded to whole
pages, and the rest hold the decoder's self-attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drafttree.backends.ops import PAGE_TOKENS, Matrix, Norm, Span, Weight
from drafttree.cache.paged import PagedState, pages_for
from drafttree.models.base import Feed, Output, chain, finish_pass
from drafttree.models.blocks import Embedding, PassInputs
from drafttree.models.decoder import Decoder, Parts, PreparedPass
from drafttree.models.loader import Loader
from drafttree.models.stack import Layers, kept_rows


@dataclass(kw_only=True)
class Encoder:
    embedding: Embedding
    layers: Layers  # Each uses layer 0 of the source's pages as scratch space for its keys and values.
    norm: Norm | None
    projections: Sequence[Sequence[Weight]]  # For each layer of the decoder, to its cross-attention keys and values.
    hidden_size: int


@dataclass(eq=False)
class SourcedState:
    """`length` and `parents` count the engine's text, source included. `paged` counts slots, padding included."""

    source: Sequence[int]
    paged: PagedState
    length: int = 0
    parents: list[int] = field(default_factory=list)
    encoded: Matrix | None = None  # The encoder's output before its norm. None if the source came from the cache.

    @property
    def uncommitted_source(self) -> int:
        """The number of source tokens yet to be committed. They are the first tentative nodes."""
        return max(0, len(self.source) - self.length)


def as_cached(source: Sequence[int]) -> list[int]:
    """The key of a source in the prefix cache.

    Encoder attention is bidirectional, so only an identical source may hit. All its ids are therefore packed into one
    big integer, which poses as the first token. Zeros pad the key to the whole pages that the source takes.
    """
    packed = int.from_bytes(np.array([1, *source], ">u4").tobytes(), "big")  # The 1 keeps leading zeros apart.
    return [packed, *[0] * (pages_for(len(source)) * PAGE_TOKENS - 1)]


class EncoderDecoder(Decoder):
    """Source tokens are only counted as they are fed. The encoder runs once, when the decoder's first token comes."""

    def __init__(self, loader: Loader, parts: Parts, encoder: Encoder) -> None:
        super().__init__(loader, parts)
        self._encoder = encoder
        self.max_source = parts.max_context
        self.max_context = 2 * parts.max_context
        self.state_bytes = PAGE_TOKENS * self.token_bytes  # The source's padding.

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
        """Runs the encoder, and commits each decoder layer's cross-attention keys and values to the source's pages."""
        ops = self.ops
        encoder = self._encoder
        length = len(state.source)
        padded = as_cached(state.source)
        pages = self.cache.extend(state.paged, padded, chain(len(padded))).pages
        written = Span(pages, 0, list(chain(length)), length)
        inputs = self.stack.lay_out([written], [state.paged], sources=[Span(pages, length, [], length)])
        state.encoded, _ = encoder.layers.run(encoder.embedding(state.source, inputs), inputs)
        for layer, projections in enumerate(encoder.projections):
            keys, values = ops.linears(state.encoded, projections, encoder.norm)
            ops.write_kv(keys, values, inputs.store, layer, inputs.layout)
        self.cache.commit(state.paged, range(len(padded)))

    def source_features(self, state: SourcedState) -> Matrix | None:
        if state.encoded is None or self._encoder.norm is None:
            return state.encoded
        return self.ops.normalize(state.encoded, self._encoder.norm)

    def prepare(self, feeds: Sequence[Feed]) -> PreparedPass:
        """Prepares the decoder's pass, which has no rows for source tokens.

        A new source is encoded here, in a pass of its own. Its pages must be committed before the decoder's can follow
        them, and they must be filled by then, because a commit lets other requests find them.
        """
        decoder_feeds = []
        source_lengths = []
        for feed in feeds:
            state = feed.state
            assert isinstance(state, SourcedState)
            source_nodes = state.uncommitted_source
            source_rows = max(0, source_nodes - len(state.parents))
            state.parents.extend(feed.parents)
            if tokens := feed.tokens[source_rows:]:
                if not state.paged.length:
                    self._encode(state)
                parents = [parent - source_nodes for parent in feed.parents[source_rows:]]
                decoder_feeds.append(Feed(state.paged, tokens, parents, feed.kept_rows))
                source_lengths.append(len(state.source))
        if not decoder_feeds:
            return PreparedPass(feeds, [], None)

        decoder_spans = []
        source_spans = []
        for span, length in zip(self.stack.extend(decoder_feeds), source_lengths, strict=True):
            pages = pages_for(length)
            source_spans.append(Span(span.pages[:pages], length, [], span.query_rows))
            decoder_spans.append(
                span._replace(pages=span.pages[pages:], committed=span.committed - pages * PAGE_TOKENS)
            )
        states = [feed.state for feed in decoder_feeds]
        inputs = self.stack.lay_out(decoder_spans, states, kept_rows(decoder_feeds), source_spans)
        return PreparedPass(feeds, [token for feed in decoder_feeds for token in feed.tokens], inputs)

    def run(self, prepared: PreparedPass, taps: Sequence[int] = ()) -> Output:
        """`taps` are layers of the decoder."""
        if prepared.inputs is not None:
            return super().run(prepared, taps)
        no_rows = self.ops.from_numpy(np.zeros((0, self._encoder.hidden_size), np.float32))
        return finish_pass(self, prepared.feeds, no_rows, [no_rows] * len(taps))

    def _lay_out_probe(self, span: Span, state: Any) -> PassInputs:
        one_token_source = Span(span.pages[:1], 1, [], span.query_rows)
        return self.stack.lay_out([span], [state], sources=[one_token_source])

    def commit(self, state: SourcedState, path: Sequence[int]) -> None:
        source_nodes = state.uncommitted_source
        self.cache.commit(state.paged, [node - source_nodes for node in path if node >= source_nodes])
        state.length += len(path)
        state.parents = []

    def free(self, state: SourcedState) -> None:
        self.cache.free(state.paged)
