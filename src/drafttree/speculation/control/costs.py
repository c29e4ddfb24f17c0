"""What a model's pass costs on this machine."""

import numpy as np

from drafttree.models.base import Network

PROBE_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64)
PROBE_SWEEPS = 3
PROBE_CONTEXT, PROBE_CONTEXT_ROWS = 2048, 6
STEEP = 3.5  # A pass this much dearer than one row is bound by arithmetic, and grows in a straight line from there.

# How much of an error to put down to the machine's speed just now, and to this number of rows.
SPEED_RATE, SHAPE_RATE = 0.2, 0.04


class PassCost:
    """A table by rows, because register tiles give the cost steps, plus terms for attention. Real passes correct it."""

    def __init__(self, table: list[float], token_seconds: float = 0.0, pair_seconds: float = 0.0) -> None:
        self._table = table  # Seconds for 1, 2, 3... rows.
        self._token_seconds = token_seconds  # To read one cached token.
        self._pair_seconds = pair_seconds  # For one row to attend to one cached token.
        self._speed = 1.0

    @classmethod
    def measure(cls, model: Network) -> "PassCost":
        model.probe(1, 0)  # Wakes the threads.
        seconds: dict[int, float] = {}
        for _ in range(PROBE_SWEEPS):
            for rows in PROBE_ROWS:
                seconds[rows] = min(seconds.get(rows, np.inf), model.probe(rows, 0))
                if rows >= 8 and seconds[rows] > STEEP * seconds[1]:
                    break
        # Noise only ever adds time, and more rows never take less.
        least = np.minimum.accumulate(list(seconds.values())[::-1])[::-1]
        table = np.interp(range(1, max(seconds) + 1), list(seconds), least).tolist()
        attending = min(model.probe(PROBE_CONTEXT_ROWS, PROBE_CONTEXT) for _ in range(2))
        pair_seconds = max(0.0, attending - seconds[PROBE_CONTEXT_ROWS]) / (PROBE_CONTEXT_ROWS * PROBE_CONTEXT)
        return cls(table, table[0] * model.token_bytes / model.pass_bytes, pair_seconds)

    def seconds(self, rows: int, sequences: int, context: float) -> float:
        """`rows` is the total over the sequences, and `context` their mean length."""
        table = self._table
        weights = table[rows - 1] if rows <= len(table) else table[-1] * rows / len(table)
        return self._speed * (weights + context * max(sequences * self._token_seconds, rows * self._pair_seconds))

    def observe(self, rows: int, sequences: int, context: float, seconds: float) -> None:
        error = min(2.0, max(0.5, seconds / self.seconds(rows, sequences, context)))
        self._speed *= error**SPEED_RATE
        self._table[min(rows, len(self._table)) - 1] *= error**SHAPE_RATE
