"""A pass's rows as one table of integers, which is all that changes between two replays of a graph.

The table begins with `FIELDS` numbers for each row. The spans' page tables and the rows' branches follow.

A row sees the positions below its `END`. The first `STRAIGHT` of them lie in its sequence's slots in that order: the
committed text, and the tentative nodes for as long as they form a chain. Its branch lists the slots of the others.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from drafttree.backends.ops import PAGE_TOKENS, Span
from drafttree.backends.torch.attention import SpanRows
from drafttree.backends.torch.transfer import send

# A row's position, the slot that it writes, the two counts above, and where its page table and its branch begin.
POSITION, SLOT, END, STRAIGHT, PAGES, BRANCH, FIELDS = map(tl.constexpr, range(7))

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)  # The numbers of rows that passes are captured for.


def bucket_of(rows: int) -> int:
    return next((bucket for bucket in BUCKETS if bucket >= rows), rows)


def _add_span(span: Span, fields: list[int], lists: list[int], lists_start: int) -> None:
    pages, committed, parents, rows = span
    pages_start = lists_start + len(lists)
    lists += pages
    if not parents:
        for row in range(rows):
            fields += row, 0, committed, committed, pages_start, 0
        return

    def slot(node: int) -> int:
        page, offset = divmod(committed + node, PAGE_TOKENS)
        return pages[page] * PAGE_TOKENS + offset

    chained = next((node for node, parent in enumerate(parents) if parent != node - 1), len(parents))
    branched: dict[int, tuple[int, list[int]]] = {}  # For a node off the chain: its ancestors on it, and its branch.
    for node, parent in enumerate(parents[chained:], chained):
        on_chain, branch = branched.get(parent) or (parent + 1, [])
        branched[node] = on_chain, [*branch, slot(node)]
    for node in range(len(parents) - rows, len(parents)):
        on_chain, branch = branched.get(node) or (node + 1, [])
        end = committed + on_chain + len(branch)
        fields += end - 1, slot(node), end, committed + on_chain, pages_start, lists_start + len(lists)
        lists += branch


class TritonLayout(SpanRows):
    """A table with room for a whole bucket of rows. Those that pad it have an `END` of 0, and write nothing."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        super().__init__(spans, device)
        self.rows = sum(span.query_rows for span in spans)
        size = bucket_of(self.rows) * FIELDS.value
        fields: list[int] = []
        lists: list[int] = []
        for span in spans:
            _add_span(span, fields, lists, size)
        self.numbers = np.array([*fields, *[0] * (size - len(fields)), *lists], np.int32)

    def __len__(self) -> int:
        return self.rows

    @cached_property
    def table(self) -> Tensor:
        return send(self.numbers, self.device)

    @property
    def positions(self) -> Tensor:
        return self.table[POSITION.value : self.rows * FIELDS.value : FIELDS.value]
