"""What passes cost on this machine: in seconds, and in the tokens that those seconds could otherwise yield."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from drafttree.models.base import Network
from drafttree.models.sparsity import Sparsity
from drafttree.speculation.control.spread import SpreadForecast

PROBE_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64)
PROBE_SWEEPS = 3
PROBE_CONTEXT, PROBE_CONTEXT_ROWS = 2048, 6
COMPUTE_BOUND = 3.5  # A pass that takes this many times one row's time grows in a straight line from there.

# A real pass corrects the estimate by these powers of its error: one for all row counts, since the machine may be
# busier just now, and one for its own row count.
SPEED_CORRECTION, TABLE_CORRECTION = 0.2, 0.04


class PassCost:
    """The seconds that one model's pass takes: a table by rows, plus terms for attention and for experts.

    A few rows cost little more than one, since reading the weights takes most of the time. Beyond that, the cost rises
    in steps, one for each register tile, which is why this is a table. In a sparse model it is for rows that share all
    of their experts, and each further expert costs the time to read it.
    """

    def __init__(self, table: list[float], token_seconds: float = 0.0, pair_seconds: float = 0.0) -> None:
        self._table = table  # Seconds for 1, 2, 3... rows.
        self._token_seconds = token_seconds  # To read one cached token's keys and values from memory.
        self._pair_seconds = pair_seconds  # For one row's arithmetic on one cached token.
        self._slowdown = 1.0
        self._spread: SpreadForecast | None = None
        self._spread_seconds = 0.0  # To read as many more experts as one row takes.

    @classmethod
    def measure(cls, model: Network) -> "PassCost":
        model.probe(1, 0)  # Wakes the threads.
        buckets = model.ops.limits.buckets
        seconds: dict[int, float] = {}
        for _ in range(PROBE_SWEEPS):
            for rows in buckets or PROBE_ROWS:
                seconds[rows] = min(seconds.get(rows, np.inf), model.probe(rows, 0))
                if rows >= 8 and seconds[rows] > COMPUTE_BOUND * seconds[1]:
                    break
        # Noise only ever adds time, and more rows never take less.
        least = np.minimum.accumulate(list(seconds.values())[::-1])[::-1]
        timed, counts = list(seconds), range(1, max(seconds) + 1)
        # A captured pass costs what its bucket does.
        table = (least[np.searchsorted(timed, counts)] if buckets else np.interp(counts, timed, least)).tolist()
        attending = min(model.probe(PROBE_CONTEXT_ROWS, PROBE_CONTEXT) for _ in range(2))
        pair_seconds = max(0.0, attending - table[PROBE_CONTEXT_ROWS - 1]) / (PROBE_CONTEXT_ROWS * PROBE_CONTEXT)
        token_seconds = table[0] * model.token_bytes / model.pass_bytes
        cost = cls(table, token_seconds, pair_seconds)
        if model.sparsity:
            cost.add_experts(model.sparsity, model.pass_bytes)
        return cost

    def add_experts(self, sparsity: Sparsity, pass_bytes: int) -> None:
        """Makes it the cost of a sparse model. The table has a row's arithmetic already, which hides some reading."""
        rows = min(4, len(self._table))
        row_seconds = (self._table[rows - 1] - self._table[0]) / max(1, rows - 1)
        self._spread = SpreadForecast(sparsity)
        self._spread_seconds = max(0.0, self._table[0] - row_seconds) * sparsity.row_bytes / pass_bytes

    def seconds(self, rows: int, sequences: int, context: float) -> float:
        """`rows` is the total over the sequences, and `context` is their mean length."""
        table = self._table
        weights = table[rows - 1] if rows <= len(table) else table[-1] * rows / len(table)
        attention = context * max(sequences * self._token_seconds, rows * self._pair_seconds)
        experts = self._spread_seconds * (self._spread.expected(rows, sequences) - 1) if self._spread else 0.0
        return self._slowdown * (weights + attention + experts)

    def observe(self, rows: int, sequences: int, context: float, seconds: float) -> None:
        if self._spread:
            self._spread.observe(rows, sequences)
        error = min(2.0, max(0.5, seconds / self.seconds(rows, sequences, context)))
        self._slowdown *= error**SPEED_CORRECTION
        self._table[min(rows, len(self._table)) - 1] *= error**TABLE_CORRECTION


class StepLoad(NamedTuple):
    """What one step's passes must do anyway."""

    requests: int  # Those that decode.
    context: float = 0.0  # Their mean length, in the target...
    draft_context: float = 0.0  # ...and in the drafter.
    prefill_rows: int = 0  # Rows of prompts in the same pass. They use up the rows that would have been nearly free.


class StepCosts:
    """Prices one step's work in tokens, so that it can be compared with the tokens that it is expected to add.

    Seconds become tokens at the rate that such steps have lately reached. Each tree grows without seeing the others,
    so a request's n nodes are priced as its part of n nodes for every request.
    """

    def __init__(self, target: PassCost, drafter: PassCost | None, load: StepLoad, speedup: float = 1.0) -> None:
        """`speedup` is that of recent steps over plain decoding."""
        self._target = target
        self._drafter = drafter
        self.load = load
        self.plain_seconds = self._target_seconds(load.requests)
        self._prefill_seconds = self._target_seconds(load.prefill_rows + load.requests) - self.plain_seconds
        self.tokens_per_second = max(1.0, speedup) * load.requests / self.plain_seconds
        self._tree_costs: list[float] = []

    def _target_seconds(self, rows: int) -> float:
        return self._target.seconds(rows, self.load.requests, self.load.context)

    def verify_seconds(self, nodes: int) -> float:
        """The target's pass with this many nodes over all trees, less what the prompts would take anyway."""
        return self._target_seconds(self.load.prefill_rows + self.load.requests + nodes) - self._prefill_seconds

    def draft_pass_cost(self, rows: int) -> float:
        """One request's part, in tokens, of a draft pass with this many rows for each request."""
        assert self._drafter
        requests = self.load.requests
        seconds = self._drafter.seconds(rows * requests, requests, self.load.draft_context)
        return self.tokens_per_second * seconds / requests

    def tree_costs(self, nodes: int) -> list[float]:
        """One request's part, in tokens, of the target's pass with 0, 1, 2... nodes for each request, up to `nodes`."""
        requests = self.load.requests
        for count in range(len(self._tree_costs), nodes + 1):
            self._tree_costs.append(self.tokens_per_second * self.verify_seconds(count * requests) / requests)
        return self._tree_costs

    def min_path_prob(self, path_probs: Sequence[float]) -> float:
        """The path probability at which one more node pays, in a tree whose nodes have these, in falling order.

        Verifying the first n nodes gains sum(path_probs[:n]) - cost(n), and the controller will take the best n. With
        the new node among them, it gains p + sum(path_probs[:n]) - cost(n + 1). This is the p that makes the best of
        the second as good as the best of the first.
        It is one cheap row's cost while a register tile has room, and high at a tile's edge.
        """
        costs = self.tree_costs(len(path_probs) + 1)
        expected = list(accumulate(path_probs, initial=0.0))
        without_it = max(tokens - costs[count] for count, tokens in enumerate(expected))
        with_it = max(tokens - costs[count + 1] for count, tokens in enumerate(expected))
        return max(0.0, without_it - with_it)
