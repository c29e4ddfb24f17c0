"""A lookup table that stays in its file."""

from collections.abc import Sequence

import numpy as np

from drafttree.backends.native import decode
from drafttree.backends.ops import Floats
from drafttree.formats.tensors import StoredTensor


class MappedTable:
    """The file is mapped, so only the rows that are looked up take memory, which the system can take back."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor
        self._bytes = tensor.raw().reshape(tensor.shape[0], -1)

    def rows(self, ids: Sequence[int]) -> Floats:
        return np.ascontiguousarray(decode(self._tensor, self._bytes[list(ids)]))
