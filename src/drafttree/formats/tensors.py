"""Tensors that are still in their files."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from drafttree.errors import DamagedFile, DrafttreeError, first_line

FLOAT_TYPES = ("f32", "f16", "bf16")

# Each type that we can compute with, as (values, bytes) of its smallest block. The quantized ones are GGUF's.
BLOCKS: dict[str, tuple[int, int]] = {
    **{"f32": (1, 4), "f16": (1, 2), "bf16": (1, 2)},
    **{"q8_0": (32, 34), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24)},
    **{"q6_0": (32, 26), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]
    # If set, the size of a head whose rotary pairs lie side by side. `raw` parts them, as transformers has them.
    paired_rows: int = 0
    # If set, the file holds the transpose of a matrix whose rows from this one on are ours.
    first_column: int | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], first_column=0)

    def rows(self, start: int, count: int) -> "StoredTensor":
        shape, size = (count, *self.shape[1:]), self.size_bytes // self.shape[0]
        if self.first_column is not None:
            return replace(self, shape=shape, first_column=self.first_column + start)
        return replace(self, shape=shape, offset=self.offset + start * size, size_bytes=count * size)

    def raw(self) -> NDArray[np.uint8]:
        """Maps just this tensor, so that loading never holds more than one tensor of the file in memory."""
        raw = np.memmap(self.path, np.uint8, "r", self.offset, self.size_bytes)
        if self.first_column is not None:
            values = raw.view(f"u{BLOCKS[self.dtype][1]}").reshape(self.shape[1], -1)
            return np.ascontiguousarray(values[:, self.first_column :][:, : self.shape[0]].T).view(np.uint8).ravel()
        if self.paired_rows:
            return raw.reshape(-1, self.paired_rows // 2, 2, self.size_bytes // self.shape[0]).swapaxes(1, 2).ravel()
        return raw

    def floats(self) -> NDArray[np.float32]:
        if self.dtype not in FLOAT_TYPES:
            raise DrafttreeError(
                f"{self.path} stores a vector as {self.dtype}; use a file with float norms and biases."
            )
        values = self.raw().view({"f32": np.float32, "f16": np.float16, "bf16": np.uint16}[self.dtype])
        if self.dtype == "bf16":  # The upper half of a float.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return np.array(values, np.float32).reshape(self.shape)


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"):  # Checks the header, and that the tensors fill the file exactly.
            pass
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        problem = f"The weights file {path} is missing, truncated or damaged ({first_line(error)})"
        raise DamagedFile(path, problem) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(
            path, 8 + length + start, end - start, entry["dtype"].lower(), tuple(entry["shape"])
        )
    return tensors
