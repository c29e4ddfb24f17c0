"""Kernels that take each row by itself: norms and embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafttree.backends.torch.ops import Norm
from drafttree.backends.triton.chip import PROGRAM_VALUES, Chip, await_inputs, blocks, padded
from drafttree.backends.triton.matmul import Linear


def _tiling(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the options of a kernel whose programs take whole rows."""
    each = max(1, PROGRAM_VALUES // padded(width))
    return (blocks(rows, each),), {"WIDTH": width, "PADDED": padded(width), "ROWS": each, "num_warps": 8}


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    place, present = row * WIDTH + column, (row < rows) & (column < WIDTH)
    await_inputs(OVERLAPS)
    values = tl.load(x + place, present, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < WIDTH)
    if CENTERED:
        values = tl.where(present, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon) * weights
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH)
    if residual is not None:
        values = (tl.load(residual + place, present).to(tl.float32) + values) * scale
    tl.store(result + place, values, present)


def normalize(
    chip: Chip, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """norm(x) or, with a residual, (residual + norm(x)) * scale."""
    result = x.new_empty(x.shape, dtype=dtype)
    grid, options = _tiling(*x.shape)
    tensors = x.contiguous(), norm.weight, norm.bias, None if residual is None else residual.contiguous(), result
    chip.launch(_normalize, grid, *tensors, len(x), float(norm.epsilon), float(scale), norm.centered, **options)
    return result


@triton.jit(do_not_specialize=["rows"])
def _embed(
    tokens: tl.tensor,
    pending: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    await_inputs(OVERLAPS)
    token = tl.load(tokens + row, row < rows, 0)
    if pending is not None:
        token = tl.where(token < 0, tl.maximum(tl.load(pending + (-1 - token), token < 0, 0), 0), token)
    values = tl.load(matrix + token.to(tl.int64) * WIDTH + column, column < WIDTH).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + token)
    tl.store(result + row * WIDTH + column, values, (row < rows) & (column < WIDTH))


def embed(chip: Chip, weight: Linear, tokens: Tensor, pending: Tensor | None = None) -> Tensor:
    """The weight's rows for these tokens, in fp32. A placeholder ~i stands for the token `pending[i]`."""
    result = tokens.new_empty(len(tokens), weight.matrix.shape[1], dtype=torch.float32)
    grid, options = _tiling(*result.shape)
    chip.launch(_embed, grid, tokens, pending, weight.matrix, weight.scales, result, len(tokens), **options)
    return result
