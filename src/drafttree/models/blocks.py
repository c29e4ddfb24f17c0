"""The blocks that every family is made of, over `Ops`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from drafttree.backends.ops import (
    Activation,
    AttentionOptions,
    Experts,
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
    recurrent: Sequence[Recurrent] = ()  # With recurrent layers: the state of each sequence.
    rows: int = 0  # In the whole pass. Blocks must not depend on it, since one recording serves any number.
    window_store: KvStore | None = None  # With sliding-window layers: their store...
    window_layout: Layout | None = None  # ...and the same rows in its pages.
    token_inputs: Sequence[Matrix] = ()  # With per-layer embeddings: each row's embedding, and its row of their table.
    # The same pass as if it had only `kept_rows`. It is there if blocks after the last that mixes rows need it.
    kept: "PassInputs | None" = None


class Block(Protocol):
    """One update of the residual stream, such as attention or an MLP with its norms."""

    @property
    def mixes_rows(self) -> bool:
        """Whether a row affects other rows, now or through a cache. After the last such block, rows can be dropped."""

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        """The residual stream after the block, [rows, hidden_size]. Given `keep`, it returns only those rows."""


class SizedExperts(NamedTuple):
    experts: Experts
    total: int
    active: int  # How many of them each row takes.
    expert_bytes: int  # The memory that one takes.


class Layer(NamedTuple):
    blocks: Sequence[Block]
    bytes: int  # The memory of the matrices that one row reads.
    weights: int  # Their number of parameters.
    experts: Sequence[SizedExperts] = ()


@dataclass(kw_only=True)
class Residual:
    """Helps a block of the usual form: norm_after_residual(x + scale * output(f(norm(x)))), for its function f."""

    output: Weight
    norm: Norm | None = None
    norm_after_residual: Norm | None = None  # As in BART.
    scale: float = 1.0
    # With an `output_norm`, as in Gemma, the form is sum_scale * (x + output_norm(output(f(norm(x))))) instead.
    output_norm: Norm | None = None
    sum_scale: float = 1.0

    def add_output(self, ops: Ops, x: Matrix, update: Matrix, keep: Rows | None) -> Matrix:
        """Finishes the block, given update = f(norm(x))."""
        if keep is not None:
            x = ops.take(x, keep)
            update = ops.take(update, keep)
        if self.output_norm is not None:
            return ops.add_normed(x, ops.linear(update, self.output), self.output_norm, self.sum_scale)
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
        return self.add_output(inputs.ops, x, self.expand(inputs.ops, x), keep)

    def expand(self, ops: Ops, x: Matrix) -> Matrix:
        """The activations before the output projection."""
        if self.gate is None:
            return ops.linear(x, self.up, self.norm, None, self.activation)
        return ops.gated(x, self.gate, self.up, self.norm, self.activation)


@dataclass(kw_only=True)
class SparseMlp:
    """A mixture of experts: x + the weighted sum of the experts that the router picks for norm(x)."""

    mixes_rows: ClassVar[bool] = False
    norm: Norm
    router: Weight
    experts: Experts
    shared: Mlp | None = None  # An expert that every row takes. It has no norm of its own.
    shared_gate: Weight | None = None  # The shared expert is multiplied by the sigmoid of its one output.
    latent: tuple[Weight, Weight] | None = None  # Projections into and out of the experts' narrower space.

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        x = x if keep is None else ops.take(x, keep)
        normed = ops.normalize(x, self.norm)
        logits, *gates = ops.linears(normed, [self.router, *([] if self.shared_gate is None else [self.shared_gate])])
        if self.shared is not None:
            update = self.shared.expand(ops, normed)
            x = self.shared.add_output(ops, x, ops.gate(update, gates[0], "sigmoid") if gates else update, None)
        if self.latent is None:
            return ops.mix_experts(normed, logits, self.experts, x)
        narrow, widen = self.latent
        return ops.linear(ops.mix_experts(ops.linear(normed, narrow), logits, self.experts), widen, None, x)


@dataclass(kw_only=True)
class DenseAndSparseMlp:
    """Gemma 4's MLP and experts side by side: sum_scale * (x + output_norm(dense(x) + sparse(x))).

    Each of the two has a norm on its input and one on its output. The router has another on its input.
    """

    mixes_rows: ClassVar[bool] = False
    dense: Mlp
    dense_output_norm: Norm
    router_norm: Norm
    router: Weight
    sparse_norm: Norm
    experts: Experts
    sparse_output_norm: Norm
    output_norm: Norm
    sum_scale: float = 1.0

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        x = x if keep is None else ops.take(x, keep)
        dense = ops.normalize(ops.linear(self.dense.expand(ops, x), self.dense.output), self.dense_output_norm)
        logits = ops.linear(x, self.router, self.router_norm)
        sparse = ops.mix_experts(ops.normalize(x, self.sparse_norm), logits, self.experts)
        both = ops.add_normed(dense, sparse, self.sparse_output_norm)
        return ops.add_normed(x, both, self.output_norm, self.sum_scale)


@dataclass(kw_only=True)
class Attention(Residual):
    """Causal self-attention over a tree: each row sees the committed text, its ancestors and itself."""

    # To queries, keys and values. Without the last, the values are the keys before their norm and RoPE. With only the
    # first, it reads what an earlier block has cached as the same `layer`.
    projections: Sequence[Weight]
    layer: int  # Blocks with one number share their keys and values.
    kv_shape: KvShape
    options: AttentionOptions
    rope: Rope | None = None
    gate: Weight | None = None  # The result is multiplied by its sigmoid. It has an output per dimension, or per head.
    # Where `Stack` has put the layer: its index in the window store, or else in the main one.
    place: tuple[bool, int] = field(init=False, default=(False, 0))

    @property
    def mixes_rows(self) -> bool:
        return len(self.projections) > 1

    def cached_in(self, inputs: PassInputs) -> tuple[KvStore, int, Layout]:
        """The store that holds its keys and values, its index there, and the pass's rows in that store's pages."""
        is_windowed, index = self.place
        store, layout = (inputs.window_store, inputs.window_layout) if is_windowed else (inputs.store, inputs.layout)
        assert store is not None and layout is not None
        return store, index, layout

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        return self.add_output(inputs.ops, x, self.attend(x, inputs), keep)

    def attend(self, x: Matrix, inputs: PassInputs) -> Matrix:
        """The heads' results, before the output projection."""
        ops = inputs.ops
        projected = ops.linears(x, [*self.projections, *([] if self.gate is None else [self.gate])], self.norm)
        queries, *kv = projected[: len(self.projections)]
        store, index, layout = self.cached_in(inputs)
        rotation = None if self.rope is None else inputs.rotations[self.rope]
        update = ops.attend(queries, store, index, layout, self.options, rotation, (kv[0], kv[-1]) if kv else None)
        return update if self.gate is None else ops.gate(update, projected[-1], "sigmoid")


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

    mixes_rows = True  # Its layout has all rows.

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        assert inputs.source_layout is not None
        ops = inputs.ops
        (queries,) = ops.linears(x, self.projections, self.norm)
        update = ops.attend(queries, inputs.store, self.layer, inputs.source_layout, self.options)
        return self.add_output(ops, x, update, keep)


@dataclass(kw_only=True)
class Scan(Residual):
    """Mamba-2 or Gated DeltaNet over a tree: each row continues the recurrence from its parent."""

    mixes_rows: ClassVar[bool] = True
    projections: Sequence[Weight]  # To the gate, the convolution's input, dt and, for DeltaNet, beta.
    mixer: Mixer
    layer: int  # Its index in a recurrent state, which counts only recurrent layers.

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        gates, conv_inputs, steps, *strengths = ops.linears(x, self.projections, self.norm)
        update = ops.scan(
            gates, conv_inputs, steps, self.mixer, inputs.recurrent, inputs.layout, self.layer, *strengths
        )
        return self.add_output(ops, x, update, keep)


class ShortConvolution(Scan):
    """LFM's C * convolution(B * x), along each row's ancestors. Its projections are to B, C and x."""

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        before, after, values = ops.linears(x, self.projections, self.norm)
        mixed = ops.convolve(ops.gate(values, before), self.mixer, inputs.recurrent, inputs.layout, self.layer)
        return self.add_output(ops, x, ops.gate(mixed, after), keep)


@dataclass(kw_only=True)
class PerLayerInput(Residual):
    """Gemma 4's activation(gate(x)) * e, for e = (table[token] + embedding_norm(projection(embedding))) / sqrt(2)."""

    mixes_rows: ClassVar[bool] = False
    gate: Weight
    activation: Activation
    projection: Weight
    embedding_norm: Norm
    columns: tuple[int, int]  # The first of this layer's columns in the table, and their number.

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        ops = inputs.ops
        embedded, table = inputs.token_inputs
        projected = ops.linear(embedded, self.projection)
        own = ops.add_normed(ops.columns(table, *self.columns), projected, self.embedding_norm, 0.5**0.5)
        return self.add_output(ops, x, ops.gate(own, ops.linear(x, self.gate), self.activation), keep)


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
