"""How many experts a pass will read. Rows of one text tend to choose the same ones, and real passes tell how much."""

import math

from drafttree.models.sparsity import Sparsity

# Until it has learned, n rows of one text count as n ** 0.72 independent ones. That fits the published figures: two
# neighbouring tokens share 38% of their experts, and four read 2.5 times as many as one.
WITHIN_TEXT = 0.72
LEARNING_RATE = 0.2


class SpreadForecast:
    """Predicts `Sparsity.last_spread`, from the number of independent rows that would choose as many experts."""

    def __init__(self, sparsity: Sparsity) -> None:
        self._sparsity = sparsity
        self._across = 1.0  # The exponent of the number of sequences...
        self._within = WITHIN_TEXT  # ...and that of the rows in each.

    def expected(self, rows: int, sequences: int) -> float:
        full = self._sparsity.full_spread
        independent = sequences**self._across * (rows / sequences) ** self._within
        return float(full * (1 - (1 - 1 / full) ** independent))

    def observe(self, rows: int, sequences: int) -> None:
        """Learns from the pass that has just run. Each exponent takes its share of the error."""
        if rows == 1:
            return
        across, within = math.log(sequences), math.log(rows / sequences)
        error = math.log(self._sparsity.last_spread / self.expected(rows, sequences))
        step = LEARNING_RATE * error / (across**2 + within**2)
        self._across = min(1.0, max(0.0, self._across + step * across))
        self._within = min(1.0, max(0.0, self._within + step * within))
