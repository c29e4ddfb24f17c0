"""What happens to heads before attention: their norms and RoPE, and the writing of keys and values to the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from drafttree.backends.torch.ops import Norm
from drafttree.backends.triton.chip import Chip, await_inputs, blocks, padded
from drafttree.backends.triton.layout import END, FIELDS, POSITION, SLOT, TritonLayout

PROGRAM_VALUES = 512  # Few, since each takes a sine and a cosine.


class Rope(NamedTuple):
    """`RopeAngles` on the device. The kernel reads the positions from the layout, so this is the same in every pass."""

    frequencies: Tensor
    amplitude: float
    query_growth: float
    growth_period: int


@triton.jit
def _prepare(
    part: tl.tuple,  # The heads, where they go, and the weight and epsilon of any norm.
    table: tl.tensor,
    rope: tl.tuple,
    rows: tl.tensor,
    IS_QUERY: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TURNED: tl.constexpr,  # The pairs of dimensions that RoPE turns.
    EACH: tl.constexpr,  # The heads that a program takes, counted over all rows.
) -> None:
    index = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    dimension = tl.arange(0, PADDED)[None, :]
    fields = table + index // HEADS * FIELDS
    is_real = index < rows * HEADS
    present = is_real & (dimension < SIZE)
    is_first, turns = dimension < TURNED, dimension < 2 * TURNED
    opposite = tl.where(is_first, dimension + TURNED, dimension - TURNED)

    values = tl.load(part[0] + index * SIZE + dimension, present, 0.0).to(tl.float32)
    partners = tl.load(part[0] + index * SIZE + opposite, present & turns, 0.0).to(tl.float32)
    if len(part) > 2:
        inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + part[3])
        values *= inverse * tl.load(part[2] + dimension, dimension < SIZE, 0.0)
        partners *= inverse * tl.load(part[2] + opposite, turns, 0.0)
    if TURNED:
        position = tl.load(fields + POSITION, is_real, 0)
        angle = position.to(tl.float32) * tl.load(rope[0] + tl.where(is_first, dimension, opposite), turns, 0.0)
        turned = values * tl.cos(angle) + tl.where(is_first, -partners, partners) * tl.sin(angle)
        values = tl.where(turns, turned * rope[1], values)
        if IS_QUERY:
            values *= 1 + rope[2] * tl.log(1 + (position // rope[3]).to(tl.float32))
    if part[1].dtype.element_ty == tl.float16:  # An infinity in the cache would make every later row NaN.
        values = tl.clamp(values, -65504.0, 65504.0)

    if IS_QUERY:
        tl.store(part[1] + index * SIZE + dimension, values, present)
    else:
        slot = tl.load(fields + SLOT, is_real, 0).to(tl.int64)
        present &= tl.load(fields + END, is_real, 0) > 0
        tl.store(part[1] + (slot * HEADS + index % HEADS) * SIZE + dimension, values, present)


@triton.jit(do_not_specialize=["rows"])
def _prepare_heads(
    table: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    rope: tl.tuple,
    rows: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TURNED: tl.constexpr,
    EACH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    if tl.program_id(1) == 0:
        if queries is not None:
            _prepare(queries, table, rope, rows, True, QUERY_HEADS, SIZE, PADDED, TURNED, EACH)
    elif tl.program_id(0) * EACH < rows * HEADS:  # noqa: SIM102 (only the second test is made when compiling)
        if keys is not None:
            if tl.program_id(1) == 1:
                _prepare(keys, table, rope, rows, False, HEADS, SIZE, PADDED, TURNED, EACH)
            else:
                _prepare(values, table, rope, rows, False, HEADS, SIZE, PADDED, 0, EACH)


class Heads(NamedTuple):
    """Queries, keys or values."""

    source: Tensor  # [rows, heads * head_size]
    target: Tensor  # A matrix like it for queries; [slots, heads, head_size] for the others.
    norm: Norm | None  # An RMS norm.

    def arguments(self) -> tuple[Tensor | float, ...]:
        return (
            self.source.contiguous(),
            self.target,
            *((self.norm.weight, float(self.norm.epsilon)) if self.norm else ()),
        )


def prepare_heads(
    chip: Chip,
    layout: TritonLayout,
    size: int,
    rope: Rope | None,
    queries: Heads | None,
    kv: tuple[Heads, Heads] | None,
) -> None:
    """Norms and rotates the heads of each row, and writes them to their targets."""
    query_heads = queries.source.shape[1] // size if queries else 0
    heads = kv[0].source.shape[1] // size if kv else 0
    each = max(1, PROGRAM_VALUES // padded(size))
    chip.launch(
        _prepare_heads,
        (blocks(layout.rows * max(query_heads, heads), each), 3 if kv else 1),
        layout.table,
        *(part and part.arguments() for part in (queries, *(kv or (None, None)))),
        rope and tuple(rope),
        layout.rows,
        query_heads,
        heads,
        size,
        padded(size),
        len(rope.frequencies) if rope else 0,
        each,
    )
