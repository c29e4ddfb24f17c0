"""How much of a model's experts its passes read."""

from collections.abc import Sequence

from drafttree.models.blocks import SizedExperts


class Sparsity:
    """The experts of all layers. A pass's *spread* is the bytes of them that it reads, over those that one row reads.

    So it lies between 1, if all rows choose the same experts, and the number of rows, if no two share one.
    """

    def __init__(self, layers: Sequence[SizedExperts]) -> None:
        self._layers = layers
        self.row_bytes = sum(layer.active * layer.expert_bytes for layer in layers)
        self.full_spread = sum(layer.total * layer.expert_bytes for layer in layers) / self.row_bytes
        self.last_spread = 1.0  # That of the latest pass.
        self._bytes_before = 0

    def _bytes_read(self) -> int:
        return sum(layer.experts.reads * layer.expert_bytes for layer in self._layers)

    def begin_pass(self) -> None:
        self._bytes_before = self._bytes_read()

    def end_pass(self) -> None:
        self.last_spread = (self._bytes_read() - self._bytes_before) / self.row_bytes
