"""SpecDec's drafter: a shallow decoder that fills a block of masks in one pass. The target is its deep encoder."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from drafttree.backends.ops import PAGE_TOKENS, AttentionOptions, KvShape, Matrix, Ops, RopeAngles, Row, Span, Weight
from drafttree.cache.paged import PagedCache, PagedState, pages_for
from drafttree.drafters.base import DrafterContext, DrafterStatus, DraftPass, ScoreJob, apply_head
from drafttree.drafters.heads.base import HeadState, Shape, TrainedHead
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.drafter import HeadConfig
from drafttree.models.base import chain
from drafttree.models.decoder import Decoder
from drafttree.models.encoder_decoder import as_cached
from drafttree.tree import ROOT

HEAD_SIZE = 64
SCORE_SCALE = HEAD_SIZE**-0.5
ATTENTION = AttentionOptions(SCORE_SCALE)
FREQUENCIES = [1000 ** (-pair / (HEAD_SIZE // 2)) for pair in range(HEAD_SIZE // 2)]
ANGLES = RopeAngles(FREQUENCIES)

# Given a layer and queries, attends to the source. Given keys and values too, attends to the text and the whole block.
Attend = Callable[..., Matrix]


def count_heads(head_config: HeadConfig) -> int:
    return max(1, head_config.target.width // (2 * HEAD_SIZE))


class MaskFiller:
    """The network, for training and drafting alike."""

    def __init__(self, ops: Ops, weights: Mapping[str, Weight], head_config: HeadConfig) -> None:
        self._ops, self._weights, self._blueprint = ops, weights, head_config
        self._norm = ops.norm(np.ones(head_config.target.width, np.float32), 1e-6)

    def _layer(self, layer: int, *names: str) -> list[Weight]:
        return [self._weights[f"layer.{layer}.{name}"] for name in names]

    def memory(self, features: Matrix, side: str) -> list[list[Matrix]]:
        """Each layer's keys and values for the target's states. The side is "hidden" for the text, or "source"."""
        x, layers = self._ops.linear(features, self._weights[side]), range(self._blueprint.layers)
        return [self._ops.linears(x, self._layer(layer, f"{side}.key", f"{side}.value")) for layer in layers]

    def masks(self, features: Matrix, embedded: Matrix, blocks: int) -> Matrix:
        """Block after block. Each mask is its own view of the last token, and of the state that produced that."""
        ops, weights, depth = self._ops, self._weights, self._blueprint.depth
        last = ops.concat([ops.linear(features, weights["hidden"]), ops.linear(embedded, weights["token"])], 1)
        x = ops.concat(ops.linears(last, [weights[f"mask.{mask}"] for mask in range(depth)]), 0)
        return ops.take(x, [mask * blocks + block for block in range(blocks) for mask in range(depth)])

    def fill(self, x: Matrix, attend: Attend) -> Matrix:
        ops, norm = self._ops, self._norm
        for layer in range(self._blueprint.layers):
            *projections, output = self._layer(layer, "query", "key", "value", "output")
            x = ops.linear(attend(layer, *ops.linears(x, projections, norm)), output, None, x)
            if self._blueprint.target.has_encoder:
                query, output = self._layer(layer, "source.query", "source.output")
                x = ops.linear(attend(layer, ops.linear(x, query, norm)), output, None, x)
            gate, up, down = self._layer(layer, "gate", "up", "down")
            x = ops.linear(ops.gated(x, gate, up, norm), down, None, x)
        return ops.linear(x, self._weights["output"])


class SpecDecState(HeadState):
    """Keys and values made from the target's hidden states: those of the text, and of an encoder's source."""

    def __init__(self, drafter: "SpecDrafter", context: DrafterContext) -> None:
        super().__init__(drafter.target, context)
        self._drafter = drafter
        self.source = context.prompt[:-1] if self.target.max_source else []
        self.block: list[Row] = []  # This step's logits, one row for each depth.

        cache = drafter.cache
        source_key = as_cached(self.source) if self.source else []
        has_source = cache.cached(source_key) == len(source_key)
        reusable = context.text[: super().cached_tokens] if has_source else []
        self.source_pages = cache.open(source_key if reusable else ())
        self.text_pages = cache.open(_text_key(self.source, reusable))
        self._cached_tokens = min(len(reusable), len(self.source) + self.text_pages.length)

    @property
    def cached_tokens(self) -> int:
        return self._cached_tokens

    def status(self) -> DrafterStatus:
        return DrafterStatus(len(self.context.text), max_scored_depth=self._drafter.head_config.depth)

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        assert hidden
        super().commit(path, hidden)
        self.block = []
        target, text = self.target, self.context.text
        if hidden.rows and self.source and not self.source_pages.length:
            features = target.source_features(hidden.state)
            assert features is not None
            self._drafter.remember(self.source_pages, as_cached(self.source), features, len(self.source), "source")
        start, end = len(self.source) + self.text_pages.length, hidden.state.length
        if start < end:
            features = target.features(target.ops.take(hidden.last, hidden.rows[start - end :]))
            key = text[start:end] if self.text_pages.length else _text_key(self.source, text[:end])
            self._drafter.remember(self.text_pages, key, features, end - start, "hidden")

    def close(self) -> None:
        self._drafter.cache.free(self.text_pages)
        self._drafter.cache.free(self.source_pages)


def _text_key(source: Sequence[int], text: Sequence[int]) -> Sequence[int]:
    """The prefix cache's key for the text after a source.

    That text's hidden states depend on the whole source, so the decoder's start token is replaced by the one integer
    that stands for the source. It is negated, so that it cannot match the key of the source's own pages.
    """
    if 0 < len(source) < len(text):
        return [-as_cached(source)[0], *text[len(source) + 1 :]]
    return text[len(source) :]


class SpecDrafter(TrainedHead):
    kind = "specdec"
    needs_hidden = HiddenNeed.ALL
    one_shot = True
    cache: PagedCache

    @staticmethod
    def shapes(head_config: HeadConfig) -> dict[str, Shape]:
        target = head_config.target
        width, embedding, inner = target.width, target.embedding_width, count_heads(head_config) * HEAD_SIZE
        sides = ["hidden", "source"][: 1 + target.has_encoder]
        reading = ["query", "key", "value", *(f"{side}.{part}" for side in sides for part in ("key", "value"))]
        layer = dict.fromkeys(reading, Shape(inner, width)) | {"output": Shape(width, inner)}
        layer |= {"gate": Shape(2 * width, width), "up": Shape(2 * width, width), "down": Shape(width, 2 * width)}
        if target.has_encoder:
            layer |= {"source.query": Shape(inner, width), "source.output": Shape(width, inner)}
        return {
            **dict.fromkeys(sides, Shape(width, width, fixed=True)),
            "token": Shape(embedding, embedding, fixed=True),
            **{f"mask.{mask}": Shape(width, width + embedding) for mask in range(head_config.depth)},
            **{f"layer.{index}.{name}": shape for index in range(head_config.layers) for name, shape in layer.items()},
            "output": Shape(width, width),
        }

    def __init__(self, checkpoint: Checkpoint, head_config: HeadConfig, target: Decoder) -> None:
        super().__init__(checkpoint, head_config, target)
        self._network = MaskFiller(self.ops, self.weights, head_config)
        shapes = [KvShape(count_heads(head_config), HEAD_SIZE)] * head_config.layers
        self.cache = PagedCache(self.ops, self.ops.kv_store(shapes, "f16"))
        self.token_bytes = self.cache.store.page_bytes // PAGE_TOKENS
        self.state_bytes = (1 + head_config.target.has_encoder) * self.cache.store.page_bytes

    def open(self, context: DrafterContext) -> SpecDecState:
        return SpecDecState(self, context)

    def remember(self, state: PagedState, tokens: Sequence[int], features: Matrix, count: int, side: str) -> None:
        ops, pages = self.ops, self.cache.extend(state, tokens, chain(len(tokens))).pages
        layout = ops.layout([Span(pages, state.length, list(chain(count)), count)])
        rotation = ops.rotation(layout, ANGLES) if side == "hidden" else None
        for layer, (keys, values) in enumerate(self._network.memory(features, side)):
            ops.write_kv(keys, values, self.cache.store, layer, layout, rotation)
        self.cache.commit(state, range(len(tokens)))

    def _fill(self, features: Matrix, roots: Sequence[int], spans: Sequence[Span], sources: Sequence[Span]) -> Matrix:
        """The masks are written as a chain, and then read everything, which lets them see each other."""
        ops, store = self.ops, self.cache.store
        written = ops.layout(spans)
        rotation, source = ops.rotation(written, ANGLES), ops.layout(sources) if self.target.max_source else None
        whole = ops.layout([Span(span.pages, span.committed + span.query_rows, [], span.query_rows) for span in spans])

        def attend(layer: int, queries: Matrix, keys: Matrix | None = None, values: Matrix | None = None) -> Matrix:
            if keys is None or values is None:
                assert source is not None
                return ops.attend(queries, store, layer, source, ATTENTION)
            ops.write_kv(keys, values, store, layer, written, rotation)
            return ops.attend(queries, store, layer, whole, ATTENTION, rotation)

        masks = self._network.masks(features, ops.embed(self.target.embedding, roots), len(roots))
        return self._network.fill(masks, attend)

    def score(self, jobs: Sequence[ScoreJob[SpecDecState]]) -> DraftPass:
        """A mask's logits serve every node of its depth, so only a step's first call runs the network."""
        depth = self.head_config.depth
        first_calls = [job for job in jobs if not job.state.block]
        if states := [job.state for job in first_calls]:
            outputs = self._fill(
                self.ops.concat([state.features for state in states], 0),
                [job.tree.tokens[ROOT] for job in first_calls],
                [self.cache.extend(state.text_pages, [0] * depth, chain(depth)) for state in states],
                [Span(state.source_pages.pages, len(state.source), [], depth) for state in states],
            )
            blocks = apply_head(self, outputs, [state.context.shortlist for state in states], [depth] * len(states))
            for state, block in zip(states, blocks, strict=True):
                self.cache.commit(state.text_pages, [])  # The masks' keys are not kept.
                state.block = block
        logits = [[job.state.block[job.tree.depth(node)] for node in job.nodes] for job in jobs]
        return DraftPass(logits, rows=len(states))

    def _dummy_pass(self, features: Matrix, rows: int, context: int) -> Matrix:
        state, depth = self.cache.open(), self.head_config.depth
        page = self.cache.extend(state, [0], [-1]).pages  # One page stands in for every context.
        span = Span(page * pages_for(context + depth), context, list(chain(depth)), depth)
        outputs = self._fill(features, [0] * rows, [span] * rows, [Span(page, 1, [], depth)] * rows)
        self.cache.free(state)
        return outputs
