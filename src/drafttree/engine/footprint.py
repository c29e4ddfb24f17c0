"""How much of the caches a request takes."""

from bisect import bisect_right
from collections.abc import Sequence

from drafttree.backends.ops import PAGE_TOKENS, Limits
from drafttree.cache.paged import pages_for
from drafttree.models.base import Model, Network

PREFILL_ROWS = Limits().prefill_rows
# A sparse model deals its rows out among its experts, so it takes enough to give each this many, up to a limit.
ROWS_PER_EXPERT, MOST_SPARSE_PREFILL_ROWS = 48, 480


def prefill_rows_of(target: Model) -> int:
    rows = target.ops.limits.prefill_rows
    if not target.sparsity:
        return rows
    return max(rows, min(MOST_SPARSE_PREFILL_ROWS, ROWS_PER_EXPERT * round(target.sparsity.full_spread)))


class Footprint:
    """Counts in pages of the target and the drafter together, with all of their layers."""

    def __init__(self, networks: Sequence[Network], prefill_rows: int = PREFILL_ROWS) -> None:
        self.prefill_rows = prefill_rows
        self._windows = [network.window for network in networks]
        self.page_bytes = PAGE_TOKENS * sum(network.token_bytes for network in networks)
        # The room that each request takes beside its tokens, such as recurrent states.
        self.state_pages = -(-sum(network.state_bytes for network in networks) // self.page_bytes)

    def pages(self, tokens: int, nodes: int = 0) -> int:
        """For a text and a tree after it. A sliding-window layer holds only its window, and the rows of one pass."""
        pages = pages_for(tokens + nodes)
        spared = sum(
            max(0, pages - 1 - pages_for(window.tokens + self.prefill_rows + nodes)) * PAGE_TOKENS * window.token_bytes
            for window in self._windows
        )
        return self.state_pages + pages - spared // self.page_bytes

    def most_tokens(self, pages: int, limit: int) -> int:
        """The longest text that fits, up to `limit`."""
        return bisect_right(range(1, limit + 1), pages, key=self.pages)
