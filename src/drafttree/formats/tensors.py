"""Tensors that are still in their files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from drafttree.errors import DrafttreeError, first_line

FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def raw(self) -> NDArray[np.uint8]:
        """Maps just this tensor, so that loading never holds more than one tensor of the file in memory."""
        return np.memmap(self.path, np.uint8, "r", self.offset, self.size_bytes)

    def floats(self) -> NDArray[np.float32]:
        return np.array(self.raw().view(FLOAT_TYPES[self.dtype]), np.float32).reshape(self.shape)


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"):  # Checks the header, and that the tensors fill the file exactly.
            pass
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise DrafttreeError(
            f"The weights file {path} is missing, truncated or damaged ({first_line(error)}); download it again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(
            path, 8 + length + start, end - start, entry["dtype"].lower(), tuple(entry["shape"])
        )
    return tensors
