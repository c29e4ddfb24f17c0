"""The blocks that every family is made of, over `Ops`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from drafttree.backends.ops import Activation, Cache, Layout, Matrix, Mixer, Norm, Ops, Recurrent, Weight


@dataclass
class Pass:
    """What the blocks of one pass share."""

    ops: Ops
    store: Cache
    layout: Layout
    rotation: Matrix = None
    sources: Layout = None  # The same rows, as query-only rows over their sources.
    states: Sequence[Recurrent] = ()


@dataclass(kw_only=True)
class Block:
    """post_norm(x + scale * output(inner(norm(x))))"""

    output: Weight
    norm: Norm = None
    norm_after_residual: Norm = None
    scale: float = 1.0

    def inner(self, x: Matrix, run: Pass) -> Matrix:
        raise NotImplementedError


@dataclass(kw_only=True)
class Mlp(Block):
    up: Weight
    gate: Weight = None
    activation: Activation

    def inner(self, x: Matrix, run: Pass) -> Matrix:
        if self.gate is None:
            return run.ops.linear(x, self.up, self.norm, None, self.activation)
        return run.ops.gated(x, self.gate, self.up, self.norm, self.activation)


@dataclass(kw_only=True)
class Attention(Block):
    """Each row sees the text and its own ancestors."""

    projections: Sequence[Weight]  # Queries, keys and values.
    layer: int  # In the cache.
    score_scale: float
    window: int = 0
    head_norms: Sequence[Norm] = (None, None)
    bias: Matrix = None

    def inner(self, x: Matrix, run: Pass) -> Matrix:
        q, k, v = run.ops.linears(x, self.projections, self.norm)
        place, (query_norm, key_norm) = (run.store, run.layout, self.layer), self.head_norms
        return run.ops.attend(
            q, k, v, run.rotation, *place, self.score_scale, self.window, query_norm, key_norm, self.bias
        )


class EncoderAttention(Attention):
    """Each row sees the whole source."""

    def inner(self, x: Matrix, run: Pass) -> Matrix:
        q, k, v = run.ops.linears(x, self.projections, self.norm)
        run.ops.attend(None, k, v, None, run.store, run.layout, self.layer, 1.0)
        return run.ops.attend(q, None, None, None, run.store, run.sources, self.layer, self.score_scale, bias=self.bias)


class CrossAttention(Attention):
    """Its one projection makes queries. All nodes read the keys and values that the encoder has left."""

    def inner(self, x: Matrix, run: Pass) -> Matrix:
        (q,) = run.ops.linears(x, self.projections, self.norm)
        return run.ops.attend(q, None, None, None, run.store, run.sources, self.layer, self.score_scale)


@dataclass(kw_only=True)
class Mamba(Block):
    projections: Sequence[Weight]  # The gate, the convolution's input, and dt.
    mixer: Mixer
    layer: int  # Among the recurrent states.

    def inner(self, x: Matrix, run: Pass) -> Matrix:
        gates, inputs, steps = run.ops.linears(x, self.projections, self.norm)
        return run.ops.scan(gates, inputs, steps, self.mixer, run.states, run.layout, self.layer)


class Layer(NamedTuple):
    blocks: Sequence[Block]
    bytes: int
    weights: int


@dataclass
class Embedding:
    tokens: Weight
    scale: float = 1.0
    positions: Weight = None
    offset: int = 0  # Of position 0 in that table.
    projection: Weight = None
    norm: Norm = None

    def __call__(self, tokens: Sequence[int], run: Pass) -> Matrix:
        ops = run.ops
        x = ops.embed(self.tokens, tokens)
        if self.projection is not None:
            x = ops.linear(x, self.projection)
        if self.scale != 1 or self.positions is not None:
            x = ops.add_positions(x, self.scale, self.positions, run.layout, self.offset)
        return x if self.norm is None else ops.normalize(x, self.norm)


def run_layers(layers: Sequence[Layer], x: Matrix, run: Pass, kept: Sequence[int] | None = None) -> Matrix:
    """Returns the rows `kept`. The others are dropped once no later block needs them."""
    ops, blocks = run.ops, [block for layer in layers for block in layer.blocks]
    last = None if kept is None else next(block for block in reversed(blocks) if not isinstance(block, Mlp))
    for block in blocks:
        inner = block.inner(x, run)
        if block is last and kept is not None:
            x, inner = ops.take(x, kept), ops.take(inner, kept)
        x = ops.linear(inner, block.output, None, x, "", block.scale)
        if block.norm_after_residual is not None:
            x = ops.normalize(x, block.norm_after_residual)
    return x
