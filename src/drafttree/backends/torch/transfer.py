"""Small arrays on their way to the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """An array in memory that the device can fetch in its own time."""
    return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)


def send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copies an array to the device. Only CUDA may do so without blocking: MPS could read it after it is freed."""
    return staged(array, device).to(device, non_blocking=device.type == "cuda")


def upload(arrays: Sequence[ArrayLike], device: torch.device) -> list[torch.Tensor]:
    """Copies several arrays of indices to the device in one transfer."""
    parts = [np.asarray(array, np.int64) for array in arrays]
    whole = send(np.concatenate([part.ravel() for part in parts]), device)
    pieces = torch.split(whole, [part.size for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
