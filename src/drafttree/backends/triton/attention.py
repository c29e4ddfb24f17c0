"""Paged tree attention, in an order that depends only on the keys' logical positions.

Positions are cut into blocks, which are dealt out to lanes in turn. A lane sums its blocks in order, with an online
softmax, and the lanes are then merged. So a long context keeps the GPU busy, with a grid of fixed size.

The rows of a tile read a block together if it holds the same keys for all of them, and else one after another. Either
way, a row's sums take the same operands.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafttree.backends.ops import PAGE_TOKENS
from drafttree.backends.triton.chip import PROGRAM_VALUES, Chip, await_inputs, blocks, padded
from drafttree.backends.triton.layout import BRANCH, END, FIELDS, PAGES, POSITION, STRAIGHT, TritonLayout

BLOCK_BYTES = 16384  # Of a block's keys, at most.
MOST_LANES = 16
PAGE = tl.constexpr(PAGE_TOKENS)
NEVER = tl.constexpr(2**30)  # Beyond every position.
LOWEST = tl.constexpr(-1e30)  # Below every score, yet finite.


@triton.jit
def _slots(table: tl.tensor, row: tl.tensor, position: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """Where a row finds the keys of these positions."""
    fields = table + row * FIELDS
    straight = tl.load(fields + STRAIGHT)
    is_straight = position < straight
    index = tl.where(
        is_straight, tl.load(fields + PAGES) + position // PAGE, tl.load(fields + BRANCH) + position - straight
    )
    found = tl.load(table + index, seen, 0)
    return tl.where(is_straight, found * PAGE + position % PAGE, found).to(tl.int64)


@triton.jit(do_not_specialize=["rows"])
def _attend_in_lanes(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    maxima: tl.tensor,  # [rows, query heads, lanes]: the highest score...
    totals: tl.tensor,  # ...the sum of the weights...
    mixtures: tl.tensor,  # ...and, with one more dimension, that of the weighted values.
    rows: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # The query heads that share a head's keys.
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,  # A tile has the group's queries of as many rows as fit.
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    first_row, head, lane = tl.program_id(0) * (TILE // GROUP), tl.program_id(1), tl.program_id(2)
    member = tl.arange(0, TILE)
    row, query_head = first_row + member // GROUP, head * GROUP + member % GROUP
    query_index = row * (HEADS * GROUP) + query_head
    is_real = (member < TILE // GROUP * GROUP) & (row < rows)
    dimension = tl.arange(0, PADDED)[None, :]
    await_inputs(OVERLAPS)

    fields = table + row * FIELDS
    end = tl.load(fields + END, is_real, 0)
    pages = tl.load(fields + PAGES, is_real, 0)
    straight = tl.load(fields + STRAIGHT, is_real, 0)
    query = tl.load(queries + query_index[:, None] * SIZE + dimension, is_real[:, None] & (dimension < SIZE), 0.0)
    start = tl.maximum(end - WINDOW, 0)
    is_live = end > 0
    # The positions from `shared_start` to `shared_end` hold the same keys for all rows of the tile.
    shared_start = tl.max(start)
    shared_end = tl.min(
        tl.where(is_live, tl.where(pages == tl.load(table + first_row * FIELDS + PAGES), straight, 0), NEVER)
    )
    shared_end = tl.minimum(shared_end, tl.load(table + first_row * FIELDS + END))
    live_rows = tl.max(tl.where(is_live, member // GROUP + 1, 0))
    first_block = tl.min(tl.where(is_live, start, NEVER)) // BLOCK
    first_block += (lane + LANES - first_block % LANES) % LANES

    maximum = tl.full((TILE,), LOWEST, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    mixture = tl.zeros((TILE, PADDED), tl.float32)
    for first in range(first_block * BLOCK, tl.max(end), LANES * BLOCK):
        position = first + tl.arange(0, BLOCK)
        is_shared = (first >= shared_start) & (first + BLOCK <= shared_end)
        for reader in range(first_row, first_row + tl.where(is_shared, 1, live_rows)):
            reader_end = tl.load(table + reader * FIELDS + END)
            seen = (position >= reader_end - WINDOW) & (position < reader_end)
            place = (_slots(table, reader, position, seen)[:, None] * HEADS + head) * SIZE + dimension
            key = tl.load(keys + place, seen[:, None] & (dimension < SIZE), 0.0)
            value = tl.load(values + place, seen[:, None] & (dimension < SIZE), 0.0)

            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if bias is not None:
                offset = position[None, :] - tl.load(fields + POSITION, is_real, 0)[:, None]
                offset = tl.minimum(tl.maximum(offset, -REACH), REACH)
                scores += tl.load(bias + query_head[:, None] * (2 * REACH + 1) + REACH + offset)
            scores = tl.where(seen[None, :], scores, float("-inf"))
            raised = tl.maximum(maximum, tl.max(scores, 1))
            weights, decay = tl.exp(scores - raised[:, None]), tl.exp(maximum - raised)
            added = tl.dot(weights.to(value.dtype), value, mixture * decay[:, None], input_precision="ieee")

            reads = (is_shared | (row == reader)) & (first < end) & (first + BLOCK > start)
            maximum = tl.where(reads, raised, maximum)
            total = tl.where(reads, total * decay + tl.sum(weights, 1), total)
            mixture = tl.where(reads[:, None], added, mixture)

    result = query_index * LANES + lane
    tl.store(maxima + result, maximum, is_real)
    tl.store(totals + result, total, is_real)
    tl.store(mixtures + result[:, None] * PADDED + dimension, mixture, (is_real & (total > 0))[:, None])


@triton.jit(do_not_specialize=["count"])
def _merge_lanes(
    maxima: tl.tensor,
    totals: tl.tensor,
    mixtures: tl.tensor,
    sinks: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,  # Of query heads, over all rows.
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    EACH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    index = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    lane = index * LANES + tl.arange(0, LANES)[None, :]
    dimension = tl.arange(0, PADDED)[None, :]
    await_inputs(OVERLAPS)
    maximum = tl.load(maxima + lane, index < count, LOWEST)
    total = tl.load(totals + lane, index < count, 0.0)
    mixture = tl.load(mixtures + lane[:, :, None] * PADDED + dimension[:, None, :], (total > 0)[:, :, None], 0.0)

    highest = tl.max(maximum, 1, keep_dims=True)
    weights = tl.exp(maximum - highest)
    divisor = tl.sum(weights * total, 1, keep_dims=True)
    if sinks is not None:
        divisor += tl.exp(tl.minimum(tl.load(sinks + index % QUERY_HEADS) - highest, 80.0))
    merged = tl.sum(weights[:, :, None] * mixture, 1) / tl.where(divisor == 0, 1.0, divisor)
    tl.store(result + index * SIZE + dimension, merged, (index < count) & (dimension < SIZE))


def attend(
    chip: Chip,
    queries: Tensor,
    cached: Tensor,
    layout: TritonLayout,
    dtype: torch.dtype,
    scale: float,
    window: int,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """`queries` are normed and rotated, and `cached` is a layer of the store, with the rows' own keys and values."""
    keys, values = cached
    rows, (_, heads, size) = len(queries), keys.shape
    query_heads, width = queries.shape[1] // size, padded(size)
    group = query_heads // heads
    lanes = min(MOST_LANES, 1 << max(1, chip.processors // heads).bit_length() - 1)
    maxima, totals = (queries.new_empty(rows, query_heads, lanes, dtype=torch.float32) for _ in range(2))
    mixtures = maxima.new_empty(rows, query_heads, lanes, width)
    chip.launch(
        _attend_in_lanes,
        (blocks(rows, padded(group) // group), heads, lanes),
        *(queries, keys, values, layout.table, bias, maxima, totals, mixtures),
        rows,
        float(scale),
        WINDOW=window or NEVER.value,
        REACH=0 if bias is None else bias.shape[1] // 2,
        HEADS=heads,
        GROUP=group,
        SIZE=size,
        PADDED=width,
        TILE=padded(group),
        BLOCK=min(64, max(16, BLOCK_BYTES // (width * keys.itemsize))),
        LANES=lanes,
        num_stages=1,
    )
    result = torch.empty_like(queries, dtype=dtype)
    each = max(1, PROGRAM_VALUES // (lanes * width))
    tensors = maxima, totals, mixtures, sinks, result
    count = rows * query_heads
    chip.launch(_merge_lanes, (blocks(count, each),), *tensors, count, query_heads, size, width, lanes, each)
    return result
