"""A decoder-only model: an embedding, a stack of layers and an output head."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafttree.backends.ops import Matrix, Norm, Span, Weight
from drafttree.cache.paged import Paged, pages_for
from drafttree.cache.window import WindowTable
from drafttree.models.base import Feed, Output, Verifies, chain, finish_pass
from drafttree.models.blocks import Embedding, Layer, PassInputs
from drafttree.models.lm_head import LmHead
from drafttree.models.loader import Loader, SizedWeight
from drafttree.models.mapped import MappedTable
from drafttree.models.sparsity import Sparsity
from drafttree.models.stack import Layers, Stack

PROBE_BYTES = 32 << 20  # Enough weights to time, in about a millisecond.


@dataclass(kw_only=True)
class Parts:
    """What a family makes of a checkpoint."""

    vocab_size: int
    max_context: int
    embedding: Embedding
    layers: Sequence[Layer]
    norm: Norm | None  # After the last layer.
    projection: Weight | None = None  # Between that norm and the unembedding, as in OPT-350M.
    unembedding: SizedWeight
    softcap: float = 0.0  # For `LmHead`.
    per_layer_table: MappedTable | None = None  # For `PerLayerInput`.


class PreparedPass(NamedTuple):
    """A pass whose rows have their slots, so that running it allocates no pages and changes no page table."""

    feeds: Sequence[Feed]
    tokens: Sequence[int]  # One for each row.
    inputs: PassInputs | None  # None if there are no rows: an encoder-decoder was fed only source tokens.


class Decoder(Paged):
    verifies: Verifies = "trees"
    max_source = 0

    def __init__(self, loader: Loader, parts: Parts) -> None:
        loader.finish()
        self.ops = loader.ops
        self.parts = parts
        self.vocab_size = parts.vocab_size
        self.max_context = parts.max_context
        self.embedding = parts.embedding.tokens
        self.stack = Stack(self.ops, parts.layers, loader.cache_type, min(parts.max_context, loader.max_context))
        # With a projection, `run` applies the norm, so that hidden states always have the width of the head's weight.
        head_norm = parts.norm if parts.projection is None else None
        self.lm_head = LmHead(self.ops, parts.unembedding.weight, head_norm, parts.softcap)
        self.cache = self.stack.cache
        self.token_bytes = self.stack.token_bytes
        self.state_bytes = self.stack.state_bytes
        self.window = self.stack.window
        self.pass_bytes = parts.unembedding.bytes + sum(layer.bytes for layer in parts.layers)
        self.pass_weights = parts.unembedding.weights + sum(layer.weights for layer in parts.layers)
        experts = [each for layer in parts.layers for each in layer.experts]
        self.sparsity = Sparsity(experts) if experts else None
        self._probed_layers = 0

    def forward(self, feeds: Sequence[Feed], taps: Sequence[int] = ()) -> Output:
        return self.run(self.prepare(feeds), taps)

    def prepare(self, feeds: Sequence[Feed]) -> PreparedPass:
        """The bookkeeping of a pass: pages and layout."""
        return PreparedPass(feeds, [token for feed in feeds for token in feed.tokens], self.stack.prepare(feeds))

    def run(self, prepared: PreparedPass, taps: Sequence[int] = ()) -> Output:
        """The arithmetic of a pass."""
        feeds, tokens, inputs = prepared
        assert inputs is not None
        if self.sparsity:
            self.sparsity.begin_pass()
        hidden, tapped = self.stack.run(*self._embed(tokens, inputs), taps)
        if self.sparsity:
            self.sparsity.end_pass()
        return finish_pass(self, feeds, self._projected(hidden), tapped)

    def _projected(self, hidden: Matrix) -> Matrix:
        parts = self.parts
        return hidden if parts.projection is None else self.ops.linear(hidden, parts.projection, parts.norm)

    def _embed(self, tokens: Sequence[int], inputs: PassInputs) -> tuple[Matrix, PassInputs]:
        x = self.parts.embedding(tokens, inputs)
        if table := self.parts.per_layer_table:
            if self.ops.pending is not None:  # The table is on the host.
                tokens = [max(0, token) for token in self.ops.pending.resolve(tokens)]
            inputs = inputs._replace(token_inputs=[x, self.ops.from_numpy(table.rows(tokens))])
        return x, inputs

    def logits(self, hidden: Matrix) -> Matrix:
        return self.lm_head(hidden)

    def features(self, hidden: Matrix) -> Matrix:
        """Hidden states after the final norm, which is how trained drafters read them."""
        return self.lm_head.features(hidden)

    def keep_window(self, tokens: int) -> None:
        """Widens what the sliding layers keep cached, for a drafter that reads it. No state may have been opened."""
        if windows := self.cache.windows:
            windows.window = max(windows.window, tokens)
            self.window = self.stack.window = self.window._replace(tokens=windows.window)

    def source_features(self, state: Any) -> Matrix | None:
        """The encoder's output, [source tokens, hidden_size], if an encoder has run for this state."""
        return None

    def probe(self, rows: int, context: int) -> float:
        """Times a few layers, and scales that up by the size of all weights. A captured pass is timed whole.

        A sparse model's rows are twins, which share all of their experts. `PassCost` adds those that real rows read.
        """
        parents = [-1] * rows if self.sparsity else list(chain(rows))
        state = self.cache.open()
        page = self.cache.extend(state, [0], [-1]).pages  # One page stands in for the whole context.
        pages = pages_for(context + rows)
        stretched = copy.copy(state)
        stretched.window = WindowTable(state.window.pages * pages)
        layers = None if self.ops.limits.buckets else self._next_probed_layers()
        probed = Layers(layers) if layers else self.stack
        start = time.perf_counter()
        inputs = self._lay_out_probe(Span(page * pages, context, parents, rows), stretched)
        result, _ = probed.run(*self._embed([0] * rows, inputs))
        if not layers:
            result = self.ops.columns(self.logits(self._projected(result)), 0, 1)
        self.ops.to_numpy(result)  # Waits for a GPU.
        seconds = time.perf_counter() - start
        self.cache.free(state)
        return seconds * self.pass_bytes / sum(layer.bytes for layer in layers) if layers else seconds

    def _next_probed_layers(self) -> list[Layer]:
        """Each probe takes the layers after those of the last, so that weights come from memory as in a real pass."""
        all_layers = self.parts.layers
        layers: list[Layer] = []
        while len(layers) < len(all_layers) and sum(layer.bytes for layer in layers) <= PROBE_BYTES:
            layers.append(all_layers[self._probed_layers % len(all_layers)])
            self._probed_layers += 1
        return layers

    def _lay_out_probe(self, span: Span, state: Any) -> PassInputs:
        return self.stack.lay_out([span], [state])
