"""Indices on their way to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(arrays: Sequence[ArrayLike], device: torch.device) -> list[torch.Tensor]:
    """One copy for all of them, which does not wait for the device's earlier work."""
    parts = [np.asarray(array, np.int64) for array in arrays]
    whole = torch.from_numpy(np.concatenate([part.ravel() for part in parts])).to(device, non_blocking=True)
    pieces = torch.split(whole, [part.size for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
