"""The layers of DFlash, DSpark and DFlash 2. They fill a block of masks, reading keys made from the target's states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Floats, Matrix, Norm, Ops, Span, Weight
from drafttree.cache.paged import PagedState
from drafttree.drafters.published.dflash_formats import DFlashConfig
from drafttree.models.base import Feed, chain
from drafttree.models.blocks import Attention, Layer, Mlp, PassInputs, Residual
from drafttree.models.families.llama import Llama
from drafttree.models.loader import Loader
from drafttree.models.stack import Stack


@dataclass(frozen=True)
class Convolution:
    """DFlash 2's causal filters along a block: one on a sublayer's normed input, and one on its output.

    A row's kernel is a constant for each channel, plus a term for each group of channels that its input chooses.
    """

    base: Floats  # [2 sides, kernel_size, groups, group_size]
    projection: Weight
    block_size: int

    def around(self, ops: Ops, x: Matrix, norm: Norm | None, sublayer: Callable[[Matrix], Matrix]) -> Matrix:
        """x + filter(sublayer(filter(norm(x))))"""
        assert norm is not None
        normed = ops.normalize(x, norm)
        chosen = ops.to_numpy(ops.linear(normed, self.projection)).reshape(-1, self.block_size, *self.base.shape[:3], 1)
        before = _filter(ops.to_numpy(normed), chosen[:, :, 0] + self.base[0])
        after = _filter(ops.to_numpy(sublayer(ops.from_numpy(before))), chosen[:, :, 1] + self.base[1])
        return ops.from_numpy(ops.to_numpy(x) + after)


def _filter(x: Floats, kernels: Floats) -> Floats:
    """`x` is [rows, hidden_size], and `kernels` [blocks, block_size, kernel_size, groups, group_size]."""
    values = x.reshape(kernels[:, :, 0].shape)
    filtered = kernels[:, :, 0] * values
    for back in range(1, kernels.shape[2]):
        filtered[:, back:] += kernels[:, back:, back] * values[:, :-back]
    return filtered.reshape(x.shape)


class BlockInputs(NamedTuple):
    """Two views of one pass's blocks."""

    chained: PassInputs  # As chains of tentative nodes, which have slots and positions.
    whole: PassInputs  # As query-only rows, which see the text and all of their block.


@dataclass(frozen=True)
class BlockLayer:
    attention: Attention
    mlp: Mlp
    is_causal: bool
    block_size: int
    convolutions: Sequence[Convolution]  # None, or one for each of the two sublayers.
    bytes: int

    def write(self, keys: Matrix, values: Matrix, inputs: PassInputs) -> None:
        block = self.attention
        assert block.rope is not None
        inputs.ops.write_kv(
            keys, values, *block.cached_in(inputs), inputs.rotations[block.rope], block.options.key_norm
        )

    def __call__(self, x: Matrix, inputs: BlockInputs) -> Matrix:
        ops, mlp = inputs.chained.ops, self.mlp

        def feed_forward(x: Matrix, norm: Norm | None) -> Matrix:
            assert mlp.gate is not None
            return ops.gated(x, mlp.gate, mlp.up, norm, mlp.activation)

        x = self._add(ops, x, 0, self.attention, lambda x, norm: self._attend(x, norm, inputs))
        return self._add(ops, x, 1, mlp, feed_forward)

    def _add(
        self, ops: Ops, x: Matrix, index: int, block: Residual, update: Callable[[Matrix, Norm | None], Matrix]
    ) -> Matrix:
        if not self.convolutions:
            return block.add_output(ops, x, update(x, block.norm), None)
        return self.convolutions[index].around(ops, x, block.norm, lambda x: ops.linear(update(x, None), block.output))

    def _attend(self, x: Matrix, norm: Norm | None, inputs: BlockInputs) -> Matrix:
        ops, block, options = inputs.chained.ops, self.attention, self.attention.options
        assert block.rope is not None
        rotation = inputs.chained.rotations[block.rope]
        queries, keys, values = ops.linears(x, block.projections, norm)
        if self.is_causal:
            return ops.attend(queries, *block.cached_in(inputs.chained), options, rotation, (keys, values))
        self.write(keys, values, inputs.chained)
        if options.window:  # Query-only rows share one window, which ends with the block. It starts at the anchor's.
            options = options._replace(window=options.window + self.block_size - 1)
        return ops.attend(queries, *block.cached_in(inputs.whole), options, rotation)


class BlockLayers:
    """The layers with their cache. It holds the text's keys and values; a block's are dropped after its pass."""

    def __init__(self, loader: Loader, config: DFlashConfig, family: Llama) -> None:
        self._ops = loader.ops
        self._block_size = config.block_size
        size = family.hidden_size
        self._fc = loader.linear("fc", size, len(config.taps) * size)
        self._hidden_norm = family.norm(loader, "hidden_norm")
        self.layers = [_load_layer(loader, config, family, index) for index in range(len(config.causal))]
        plain = [Layer((layer.attention, layer.mlp), layer.bytes, 0) for layer in self.layers]
        self.stack = Stack(self._ops, plain, loader.cache_type, loader.max_context)

    def remember(self, states: Sequence[PagedState], texts: Sequence[Sequence[int]], taps: Matrix) -> None:
        """Adds tokens to each state. `taps` has a row for each token, with the target's states side by side."""
        ops = self._ops
        feeds = [Feed(state, text, chain(len(text)), 0) for state, text in zip(states, texts, strict=True)]
        inputs = self.stack.lay_out(self.stack.extend(feeds), states)
        weights = [weight for layer in self.layers for weight in layer.attention.projections[1:]]
        projected = ops.linears(ops.linear(taps, self._fc), weights, self._hidden_norm)
        for layer, keys, values in zip(self.layers, projected[::2], projected[1::2], strict=True):
            layer.write(keys, values, inputs)
        for state, text in zip(states, texts, strict=True):
            self.stack.cache.commit(state, range(len(text)))

    def fill(self, states: Sequence[PagedState], x: Matrix) -> Matrix:
        """Runs one block after each state's text. `x` and the result are [states * block_size, hidden_size]."""
        size = self._block_size
        inputs = self.lay_out([self.stack.cache.extend(state, [0] * size, chain(size)) for state in states], states)
        for layer in self.layers:
            x = layer(x, inputs)
        for state in states:
            self.stack.cache.commit(state, [])
        return x

    def lay_out(self, spans: Sequence[Span], states: Sequence[PagedState]) -> BlockInputs:
        whole = [Span(span.pages, span.committed + span.query_rows, [], span.query_rows) for span in spans]
        return BlockInputs(self.stack.lay_out(spans, states), self.stack.lay_out(whole, states))


def _load_layer(loader: Loader, config: DFlashConfig, family: Llama, index: int) -> BlockLayer:
    def convolution(name: str) -> Convolution:
        size, groups = family.hidden_size, family.hidden_size // config.group_size
        base = loader.floats(f"{name}.base_kernel", 2, config.kernel_size, size)
        projection = loader.linear(f"{name}.kernel_projection", 2 * config.kernel_size * groups, size)
        return Convolution(np.reshape(base, (2, config.kernel_size, groups, -1)), projection, config.block_size)

    before = loader.loaded_bytes
    attention, mlp = family.attention(loader, index), family.mlp(loader, index)
    names = ("attention_conv", "mlp_conv") if config.kernel_size else ()
    convolutions = [convolution(f"model.layers.{index}.{name}") for name in names]
    size_bytes = loader.loaded_bytes - before
    return BlockLayer(attention, mlp, config.causal[index], config.block_size, convolutions, size_bytes)
