"""Linear layers. One program sums the whole inner dimension of its tile, first column to last."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafttree.backends.ops import Activation
from drafttree.backends.triton.chip import Chip, await_inputs, blocks, padded

TILE_ROWS = 64


class Linear(NamedTuple):
    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None
    scales: Tensor | None  # For an int8 matrix: one for each output.
    dtype: torch.dtype  # The type in which it takes its input.

    @property
    def kind(self) -> Hashable:
        return self.matrix.dtype, self.dtype, self.bias is None


def quantize(weight: Linear) -> Linear:
    values = weight.matrix.float()
    scales = values.abs().amax(1).clamp(min=1e-30) / 127
    return weight._replace(matrix=(values / scales[:, None]).round_().to(torch.int8), scales=scales)


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # How many are loaded at a time...
    stages: int  # ...and how many such loads are under way.


@cache
def tile_for(chip: Chip, outputs: int, inputs: int, weight_size: int, input_size: int, matrices: int) -> Tile:
    """The widest tile that still gives nearly every processor one. The sizes are bytes per value."""
    rows = TILE_ROWS if weight_size == 2 else 16
    width = 128 // matrices
    while width > 16 and blocks(outputs, width) < 0.7 * chip.processors:
        width //= 2
    depth = 32 if input_size == 4 else min(padded(inputs), 256, 16384 // (width * weight_size * matrices))
    stage_bytes = depth * (width * weight_size * matrices + rows * input_size)
    return Tile(rows, width, depth, min(4, chip.shared_bytes * 9 // 10 // stage_bytes))


@triton.jit
def _activate(x: tl.tensor, scale: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "relu2":
        x *= tl.maximum(x, 0.0)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "softcap":
        x = 2 * tl.sigmoid(2 * x / scale) - 1
    elif ACTIVATION == "clamped_swiglu":
        x = tl.minimum(x, 7.0)
        x *= tl.sigmoid(1.702 * x)
    return x


@triton.jit
def _load(start: tl.tensor, left: tl.tensor, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr) -> tl.tensor:
    """The next `DEPTH` values of each row of a weight, which has `left` of them."""
    step = tl.arange(0, DEPTH)[None, :]
    return tl.load(start + step, step < left, 0) if IS_RAGGED else tl.load(start + step)


@triton.jit
def _scale_and_shift(
    sums: tl.tensor, output: tl.tensor, biases: tl.tuple, scales: tl.tuple, WHICH: tl.constexpr
) -> tl.tensor:
    if scales is not None:
        sums *= tl.load(scales[WHICH] + output)[None, :]
    if biases is not None:
        sums += tl.load(biases[WHICH] + output)[None, :].to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    matrices: tl.tuple,
    biases: tl.tuple,
    scales: tl.tuple,
    results: tl.tuple,  # One for each matrix, or one for a gate and the projection that it multiplies.
    residual: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tuple,  # The width of each result.
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    step = tl.arange(0, DEPTH)[None, :]
    block = tl.program_id(1)
    for which in tl.static_range(len(outputs)):
        if (block >= 0) & (block * WIDTH < outputs[which]):
            column = block * WIDTH + tl.arange(0, WIDTH)
            output = tl.minimum(column, outputs[which] - 1)  # Columns past the end repeat the last, and are not stored.
            starts = output.to(tl.int64)[:, None] * INPUTS
            sums = tl.zeros((ROWS, WIDTH), tl.float32)
            up_sums = tl.zeros((ROWS, WIDTH), tl.float32)
            for first in range(0, INPUTS, DEPTH):
                present = (row < rows) & (first + step < INPUTS) if INPUTS % DEPTH else row < rows
                values = tl.load(x + row * INPUTS + first + step, present, 0.0)
                matrix = _load(matrices[which] + starts + first, INPUTS - first, DEPTH, INPUTS % DEPTH)
                sums = tl.dot(values, tl.trans(matrix.to(values.dtype)), sums, input_precision="ieee")
                if len(matrices) > len(results):
                    matrix = _load(matrices[1] + starts + first, INPUTS - first, DEPTH, INPUTS % DEPTH)
                    up_sums = tl.dot(values, tl.trans(matrix.to(values.dtype)), up_sums, input_precision="ieee")

            sums = _scale_and_shift(sums, output, biases, scales, which)
            sums = _activate(sums, scale, ACTIVATION) * scale
            if len(matrices) > len(results):
                up_sums = _scale_and_shift(up_sums, output, biases, scales, 1)
                sums *= tl.clamp(up_sums, -7.0, 7.0) + 1 if ACTIVATION == "clamped_swiglu" else up_sums
            place = row.to(tl.int64) * outputs[which] + column[None, :]
            wanted = (row < rows) & (column[None, :] < outputs[which])
            if residual is not None:
                sums += tl.load(residual + place, wanted).to(tl.float32)
            tl.store(results[which] + place, sums, wanted)
        block -= (outputs[which] + WIDTH - 1) // WIDTH


def matmul(
    chip: Chip,
    x: Tensor,
    weights: Sequence[Linear],
    dtype: torch.dtype,
    activation: Activation = "",
    scale: float = 1.0,
    residual: Tensor | None = None,
    up: Linear | None = None,
) -> list[Tensor]:
    """residual + scale * activation(weight(x)) * up(x), for each weight, in one launch. All are of one `kind`."""
    rows, inputs = x.shape
    outputs = tuple(len(weight.matrix) for weight in weights)
    tile = tile_for(chip, sum(outputs), inputs, weights[0].matrix.itemsize, x.itemsize, 2 if up else 1)
    results = tuple(x.new_empty(rows, count, dtype=dtype) for count in outputs)
    matrices, biases, scales, _ = zip(*weights, *([up] if up else []), strict=True)
    chip.launch(
        _matmul,
        (blocks(rows, tile.rows), sum(blocks(count, tile.outputs) for count in outputs)),
        x.contiguous(),
        matrices,
        None if biases[0] is None else biases,
        None if scales[0] is None else scales,
        results,
        None if residual is None else residual.contiguous(),
        rows,
        float(scale),
        outputs,
        inputs,
        activation,
        *tile[:3],
        num_stages=tile.stages,
    )
    return list(results)
