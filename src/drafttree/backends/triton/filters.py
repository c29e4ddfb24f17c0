"""top_k, top_p and min_p, without a sort: each finds the lowest score that stays, by bisection."""

import triton
import triton.language as tl

from drafttree.backends.triton.chip import await_inputs

INFINITY = tl.constexpr(float("inf"))
FINITE = tl.constexpr(3e38)


@triton.jit
def _scan(
    scores: tl.tensor, size: tl.tensor, bar: tl.tensor, top: tl.tensor, coldness: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The weight of the scores that reach the bar, the lowest of them, and the highest of the others."""
    weight = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), INFINITY, tl.float32)
    below = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in range(0, size, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < size, -INFINITY)
        weight += tl.where(score >= bar, tl.exp((score - top) * coldness), 0.0)
        above = tl.where(score >= bar, tl.minimum(above, score), above)
        below = tl.where(score < bar, tl.maximum(below, score), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cut(scores: tl.tensor, size: tl.tensor, bar: tl.tensor, ties: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Keeps the scores above the bar, and the first `ties` of those that equal it."""
    tied_before = 0
    for first in range(0, size, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < size, -INFINITY)
        tied = (score == bar).to(tl.int32)
        stays = (score > bar) | ((score == bar) & (tied_before + tl.cumsum(tied, 0) <= ties))
        tl.store(scores + token, tl.where(stays, score, -INFINITY), token < size)
        tied_before += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def _keep_best(
    scores: tl.tensor,
    size: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Keeps the fewest best scores whose weights add up to `count`, plus a `share` of all.

    A score weighs exp((score - top) * coldness). With a coldness of 0, that counts them.
    """
    total, low, _ = _scan(scores, size, -FINITE, top, coldness, BLOCK)
    goal = count + share * total
    high = top
    beyond = 0.0  # The weight of the scores above `high`.
    while low < high:
        middle = low / 2 + high / 2
        weight, above, below = _scan(scores, size, tl.where(middle > low, middle, high), top, coldness, BLOCK)
        low = tl.where(weight >= goal, above, low)
        high = tl.where(weight >= goal, high, below)
        beyond = tl.where(weight >= goal, beyond, weight)
    _cut(scores, size, low, tl.maximum(tl.ceil((goal - beyond) / tl.exp((low - top) * coldness)), 1.0), BLOCK)


@triton.jit
def filter_rows(
    matrix: tl.tensor, settings: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr
) -> None:
    """Sets the scores that the filters rule out to -inf.

    A row's settings are its top_k, its top_p, one over its temperature, and how far min_p lets it fall below the top.
    """
    scores, own = matrix + tl.program_id(0).to(tl.int64) * size, settings + 4 * tl.program_id(0)
    await_inputs(OVERLAPS)
    top_k, top_p, coldness, margin = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    _, _, top = _scan(scores, size, INFINITY, 0.0, 0.0, BLOCK)
    if top_k > 0:
        _keep_best(scores, size, top, 0.0, top_k, 0.0, BLOCK)
    if top_p < 1:
        _keep_best(scores, size, top, coldness, 0.0, top_p, BLOCK)
    if margin < INFINITY:
        _cut(scores, size, top - margin, size, BLOCK)
