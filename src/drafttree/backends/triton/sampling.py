"""Noise and top-k for all rows of a step at once, with the same rules and the same noise as the native kernels.

Each chunk of a row finds its own best tokens, and one program for each row then merges them.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from drafttree.backends.ops import LogitParams, Ranking, Row
from drafttree.backends.torch.sampling import COLDEST, WORD, has_penalties, penalized
from drafttree.backends.torch.transfer import send
from drafttree.backends.triton.chip import Chip, await_inputs, blocks, padded
from drafttree.backends.triton.filters import FINITE, INFINITY, filter_rows

CHUNK = 2048
FILTER_BLOCK = 8192

Asked = Sequence[tuple[Row, LogitParams, int]]


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _gumbel(token: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """`low` and `high` are the halves of the key."""
    bits = _scramble(_scramble((token ^ low).to(tl.uint32, bitcast=True)) + high.to(tl.uint32, bitcast=True))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    rest = 1 - uniform
    # This is -log(1 - uniform), corrected for the rounding of the difference. The winners have a tiny `uniform`.
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * uniform / (rest - 1)))


@triton.jit(do_not_specialize=["count"])
def _rank_chunks(
    logits: tl.tensor,
    asked: tl.tensor,  # For each row: its number in the logits, the halves of its key, and its temperature's bits.
    best_scores: tl.tensor,  # [rows, chunks, count]
    best_tokens: tl.tensor,
    totals: tl.tensor,  # [rows, chunks]: the sum of exp((score - the chunk's best) * coldness).
    stride: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    coldness: tl.tensor,
    CHUNK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    own, first = asked + 4 * tl.program_id(0), tl.program_id(1) * CHUNK
    chunk = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    token = first + tl.arange(0, CHUNK)
    await_inputs(OVERLAPS)
    scores = tl.load(logits + tl.load(own).to(tl.int64) * stride + token, token < size, -INFINITY).to(tl.float32)
    scores = tl.where(scores == scores, scores, -INFINITY)
    temperature = tl.load(own + 3).to(tl.float32, bitcast=True)
    if temperature > 0:
        scores += temperature * _gumbel(token, tl.load(own + 1), tl.load(own + 2))
    tl.store(totals + chunk, tl.sum(tl.exp((scores - tl.maximum(tl.max(scores), -FINITE)) * coldness)))
    for place in range(count):
        score, index = tl.max(scores, 0, return_indices=True, return_indices_tie_break_left=True)
        tl.store(best_scores + chunk * count + place, score)
        tl.store(best_tokens + chunk * count + place, first + index)
        scores = tl.where(token == first + index, -INFINITY, scores)


@triton.jit(do_not_specialize=["count"])
def _merge_chunks(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    totals: tl.tensor,
    result: tl.tensor,  # [rows, 2, count]: the tokens, and the bits of their scores.
    chunks: tl.tensor,
    count: tl.tensor,
    coldness: tl.tensor,
    SOFTENS: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    own, index = result + tl.program_id(0) * 2 * count, tl.arange(0, PADDED)
    first_chunk = tl.program_id(0) * chunks
    await_inputs(OVERLAPS)
    cursors = (first_chunk + index) * count  # Each chunk's best token that is not taken yet.
    heads = tl.load(best_scores + cursors, index < chunks, -INFINITY)
    top = tl.maximum(tl.max(heads), -FINITE)
    total = tl.sum(tl.load(totals + first_chunk + index, index < chunks, 0.0) * tl.exp((heads - top) * coldness))
    for place in range(count):
        heads = tl.load(best_scores + cursors, index < chunks, -INFINITY)
        score, winner = tl.max(heads, 0, return_indices=True, return_indices_tie_break_left=True)
        token = tl.load(best_tokens + tl.sum(tl.where(index == winner, cursors, 0)))
        tl.store(own + place, tl.where(score > -INFINITY, token, -1))
        if SOFTENS:
            score = tl.exp((score - top) * coldness) / total
        tl.store(own + count + place, score.to(tl.int32, bitcast=True))
        cursors += (index == winner).to(tl.int32)


def _filters(rule: LogitParams) -> tuple[float, float, float, float] | None:
    """A row's settings for `filter_rows`, if it has any."""
    if rule.temperature == 0 or not (rule.top_k or rule.top_p < 1 or rule.min_p > 0):
        return None
    margin = -rule.temperature * math.log(rule.min_p) if rule.min_p > 0 else math.inf
    return min(rule.top_k, rule.vocabulary), rule.top_p, 1 / max(rule.temperature, COLDEST), margin


def apply_rules(chip: Chip, asked: Asked) -> Tensor:
    """A copy of the rows' logits, after their penalties and filters."""
    scores = penalized([(row, rule) for row, rule, _ in asked])
    filters = [_filters(rule) for _, rule, _ in asked]
    if any(filters):
        settings = send(np.array([own or (0, 1, 1, math.inf) for own in filters], np.float32), scores.device)
        size = scores.shape[1]
        block = min(FILTER_BLOCK, padded(size))
        chip.launch(filter_rows, (len(scores),), scores, settings, size, block, num_warps=max(1, block // 512))
    return scores


def rank(chip: Chip, asked: Asked, count: int, score_temperature: float = 0.0) -> Tensor:
    """[rows, 2, count]: each row's best tokens, and the bits of their scores. An impossible token is -1."""
    first, first_rule, _ = asked[0]
    logits, numbers = cast(Tensor, first.logits), [row.number for row, _, _ in asked]
    if not logits.is_contiguous() or any(
        row.logits is not first.logits or has_penalties(rule) or _filters(rule) for row, rule, _ in asked
    ):
        logits, numbers = apply_rules(chip, asked), list(range(len(asked)))
    table = np.empty((len(asked), 4), np.uint32)
    table[:, :3] = [(number, key & WORD, key >> 32) for number, (_, _, key) in zip(numbers, asked, strict=True)]
    table.view(np.float32)[:, 3] = [rule.temperature for _, rule, _ in asked]

    rows, size = len(asked), min(first_rule.vocabulary, logits.shape[1])
    chunk = min(CHUNK, padded(size))
    chunks = blocks(size, chunk)
    coldness = 1 / max(score_temperature or 1.0, COLDEST)
    best_scores = logits.new_empty(rows, chunks, count, dtype=torch.float32)
    found = best_scores, torch.empty_like(best_scores, dtype=torch.int32), best_scores.new_empty(rows, chunks)
    settings = send(table.view(np.int32), logits.device)
    chip.launch(_rank_chunks, (rows, chunks), logits, settings, *found, logits.shape[1], size, count, coldness, chunk)
    result = settings.new_empty(rows, 2, count)
    softens = bool(score_temperature)
    chip.launch(_merge_chunks, (rows,), *found, result, chunks, count, coldness, softens, padded(chunks), num_warps=1)
    return result


def download(ranked: Tensor) -> list[Ranking]:
    """Waits for the result of `rank`, and leaves out its impossible tokens. They come last."""
    found = ranked.cpu().numpy()
    tokens, scores = found[:, 0], found[:, 1].view(np.float32)
    rows = zip(tokens.tolist(), scores.tolist(), (tokens >= 0).sum(1).tolist(), strict=True)
    return [(own_tokens[:count], own_scores[:count]) for own_tokens, own_scores, count in rows]
