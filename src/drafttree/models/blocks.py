"""The blocks that every family is made of, over `Ops`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from drafttree.backends.ops import (
    Activation,
    AttentionOptions,
    KvShape,
    KvStore,
    Layout,
    Matrix,
    Mixer,
    Norm,
    Ops,
    Recurrent,
    Rotation,
    Weight,
)
from drafttree.models.rope import Rope

Rows = Sequence[int]


class PassInputs(NamedTuple):
    """All that the blocks of one pass need beside the hidden states. It is complete before any of them runs."""

    ops: Ops
    store: KvStore
    layout: Layout
    rotations: Mapping[Rope, Rotation]  # One for each distinct RoPE among the layers.
    kept_rows: Rows | None = None  # The rows whose results are wanted. None is all.
    source_layout: Layout | None = None  # With an encoder: the same rows, as query-only rows over their sources.
    recurrent: Sequence[Recurrent] = ()  # With Mamba layers: the state of each sequence.
    rows: int = 0  # In the whole pass. Blocks must not depend on it, since one recording serves any number.


class Block(Protocol):
    """One update of the residual stream, such as attention or an MLP with its norms."""

    @property
    def mixes_rows(self) -> bool:
        """Whether a row affects other rows, now or through a cache. After the last such block, rows can be dropped."""

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        """The residual stream after the block, [rows, hidden_size]. Given `keep`, it returns only those rows."""


class Layer(NamedTuple):
    blocks: Sequence[Block]
    bytes: int  # The memory that its matrices take.
    weights: int  # Their number of parameters.


@dataclass(kw_only=True)
class Residual:
    """Helps a block of the usual form: norm_after_residual(x + scale * output(f(norm(x)))), for its function f."""

    output: Weight
    norm: Norm | None = None
    norm_after_residual: Norm | None = None  # As in BART. This is not Gemma's norm before the sum.
    scale: float = 1.0

    def add_output(self, ops: Ops, x: Matrix, update: Matrix, keep: Rows | None) -> Matrix:
        """Finishes the block, given update = f(norm(x)). The sum is fused into the output matmul."""
        if keep is not None:
            x = ops.take(x, keep)
            update = ops.take(update, keep)
        x = ops.linear(update, self.output, None, x, "", self.scale)
        return x if self.norm_after_residual is None else ops.normalize(x, self.norm_after_residual)


@dataclass(kw_only=True)
class Mlp(Residual):
    """activation(up(x)) or, with a gate, activation(gate(x)) * up(x)."""

    mixes_rows: ClassVar[bool] = False
    up: Weight
    gate: Weight | None = None
    activation: Activation

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        if self.gate is None:
            update = ops.linear(x, self.up, self.norm, None, self.activation)
        else:
            update = ops.gated(x, self.gate, self.up, self.norm, self.activation)
        return self.add_output(ops, x, update, keep)


@dataclass(kw_only=True)
class Attention(Residual):
    """Causal self-attention over a tree: each row sees the committed text, its ancestors and itself."""

    mixes_rows: ClassVar[bool] = True
    projections: Sequence[Weight]  # To queries, keys and values.
    layer: int  # Its index in the KV store, which counts only attention layers.
    kv_shape: KvShape
    options: AttentionOptions
    rope: Rope | None = None

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        queries, keys, values = ops.linears(x, self.projections, self.norm)
        rotation = None if self.rope is None else inputs.rotations[self.rope]
        update = ops.attend(queries, inputs.store, self.layer, inputs.layout, self.options, rotation, (keys, values))
        return self.add_output(ops, x, update, keep)


class EncoderAttention(Attention):
    """Bidirectional self-attention, without RoPE. It writes all keys and values, and then each row reads them all."""

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        assert inputs.source_layout is not None
        ops = inputs.ops
        queries, keys, values = ops.linears(x, self.projections, self.norm)
        ops.write_kv(keys, values, inputs.store, self.layer, inputs.layout)
        update = ops.attend(queries, inputs.store, self.layer, inputs.source_layout, self.options)
        return self.add_output(ops, x, update, keep)


class CrossAttention(Attention):
    """Attends to the keys and values made of the encoder's output, without RoPE. Its one projection makes queries."""

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        assert inputs.source_layout is not None
        ops = inputs.ops
        (queries,) = ops.linears(x, self.projections, self.norm)
        update = ops.attend(queries, inputs.store, self.layer, inputs.source_layout, self.options)
        return self.add_output(ops, x, update, keep)


@dataclass(kw_only=True)
class Mamba(Residual):
    """Mamba-2 over a tree: each row continues the recurrence from its parent."""

    mixes_rows: ClassVar[bool] = True
    projections: Sequence[Weight]  # To the gate, the convolution's input, and dt.
    mixer: Mixer
    layer: int  # Its index in a recurrent state, which counts only Mamba layers.

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        gates, conv_inputs, steps = ops.linears(x, self.projections, self.norm)
        update = ops.scan(gates, conv_inputs, steps, self.mixer, inputs.recurrent, inputs.layout, self.layer)
        return self.add_output(ops, x, update, keep)


@dataclass
class Embedding:
    """norm(scale * projection(tokens[id]) + positions[position + offset]). All but the first table is optional."""

    tokens: Weight
    scale: float = 1.0
    positions: Weight | None = None
    offset: int = 0
    projection: Weight | None = None
    norm: Norm | None = None

    def __call__(self, tokens: Sequence[int], inputs: PassInputs) -> Matrix:
        ops = inputs.ops
        x = ops.embed(self.tokens, tokens)
        if self.projection is not None:
            x = ops.linear(x, self.projection)
        if self.scale != 1 or self.positions is not None:
            x = ops.add_positions(x, self.scale, self.positions, inputs.layout, self.offset)
        return x if self.norm is None else ops.normalize(x, self.norm)
