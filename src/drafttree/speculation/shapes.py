"""Fills in a tree's shape from whichever of its measures the user gave."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate

from drafttree.errors import DrafttreeError
from drafttree.params import MAX_BUDGET, MAX_DEPTH, Speculation

DEFAULT_BUDGET = 14
BEAM_WIDTH, BEAM_DEPTH = 4, 3


def _check_fits(shape: str, nodes: int, budget: int | None) -> None:
    if nodes > (budget or MAX_BUDGET):
        raise DrafttreeError(
            f"A tree of {shape} has {nodes} nodes, and the budget is {budget or MAX_BUDGET}; make the tree smaller."
        )


def chain_length(settings: Speculation) -> int:
    return min(MAX_DEPTH, *([size for size in (settings.budget, settings.depth) if size] or [4]))


def rectangle(settings: Speculation) -> tuple[int, int]:
    """A width and a depth. Left to itself, it is about twice as deep as wide."""
    width, depth = settings.width, settings.depth
    if depth:
        width = width or (max(1, settings.budget // depth) if settings.budget else min(depth, MAX_BUDGET // depth))
    else:
        budget = settings.budget or max(DEFAULT_BUDGET, min(MAX_BUDGET, 4 * (width or 0)))
        width = width or max(1, round(math.sqrt(budget / 2)))
        depth = min(MAX_DEPTH, max(1, budget // width))
    if settings.budget and not settings.width:
        depth = min(depth, settings.budget)
    _check_fits(f"width {width} and depth {depth}", width * depth, settings.budget)
    return width, depth


def beam(settings: Speculation) -> tuple[int, int]:
    """A width and a depth. Beams share their prefixes, so they may add up to more than the budget."""
    budget = settings.budget
    depth = settings.depth or min(budget or BEAM_DEPTH, BEAM_DEPTH)
    width = settings.width or (-(-budget // depth) if budget else BEAM_WIDTH)
    if not budget:
        _check_fits(f"width {width} and depth {depth}", width * depth, None)
    return width, depth


def count_nodes(branching: Sequence[int]) -> int:
    return sum(accumulate(branching, operator.mul))


def branching(settings: Speculation) -> Sequence[int]:
    """Widens a chain evenly, from the root down, for as long as it fits. A depth alone gives a binary tree."""
    if settings.branching:
        factors = settings.branching[: settings.depth]
        _check_fits(f"branching {list(factors)}", count_nodes(factors), settings.budget)
        return factors
    budget = settings.budget or (
        min(MAX_BUDGET, count_nodes([2] * settings.depth)) if settings.depth else DEFAULT_BUDGET
    )
    factors = [1] * min(budget, settings.depth or max(1, (budget + 1).bit_length() - 1))
    while True:
        levels = [level for level in range(len(factors)) if not level or factors[level] < factors[level - 1]]
        wider = ([*factors[:level], factors[level] + 1, *factors[level + 1 :]] for level in reversed(levels))
        fitting = next((option for option in wider if count_nodes(option) <= budget), None)
        if fitting is None:
            return factors
        factors = fitting
