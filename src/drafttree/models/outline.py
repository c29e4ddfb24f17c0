"""A model built without its weights. Its config and its tensors' shapes give its sizes, and show whether it loads."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafttree.backends.native import NativeOps
from drafttree.backends.ops import CacheType, ExpertWeights
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import StoredTensor
from drafttree.models import load_model
from drafttree.models.base import Model


class Outline(NamedTuple):
    model: Model  # It has every size, and cannot run.
    weight_bytes: int


@dataclass(frozen=True)
class _BlankTensor(StoredTensor):
    """A tensor whose file is never opened."""

    def raw(self) -> NDArray[np.uint8]:
        return np.zeros(0, np.uint8)

    def floats(self) -> NDArray[np.float32]:
        return np.ones(self.shape, np.float32)


class _CountingOps(NativeOps):
    """Counts the bytes of matrices instead of loading them."""

    held_bytes = 0

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Any:
        self.held_bytes += self.weight_bytes(tensor, format)
        return object()

    def experts(self, weights: ExpertWeights) -> Any:
        return object()


def outline(checkpoint: Checkpoint, format: str | None = None, kv_cache: CacheType | None = None) -> Outline:
    """A model of one of our families, as the native back end would load it. It is refused as it would be then."""
    blanks: dict[str, StoredTensor] = {
        name: _BlankTensor(**{field.name: getattr(tensor, field.name) for field in fields(StoredTensor)})
        for name, tensor in checkpoint.tensors.items()
    }
    ops = _CountingOps()
    model = load_model(replace(checkpoint, tensors=blanks), ops, format, kv_cache)
    return Outline(model, ops.held_bytes)
