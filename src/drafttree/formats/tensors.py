"""Tensors that are still in their files."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from drafttree.errors import DamagedFile, DrafttreeError, first_line

FLOAT_TYPES = ("f32", "f16", "bf16")
INDEX_TYPES = {"i32": 4, "i64": 8}  # With their bytes. A draft head lists its tokens in one of these, as d2t.

# Each type that we can compute with, as (values, bytes) of its smallest block. The quantized ones are GGUF's.
BLOCKS: dict[str, tuple[int, int]] = {
    **{"f32": (1, 4), "f16": (1, 2), "bf16": (1, 2)},
    **{"q8_0": (32, 34), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24)},
    **{"q6_0": (32, 26), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176)},
    **{"q6_k": (256, 210), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "mxfp4": (32, 17), "nvfp4": (64, 36)},
    **{"iq3_s": (256, 110), "iq3_xxs": (256, 98), "iq2_s": (256, 82), "iq2_xs": (256, 74), "iq2_xxs": (256, 66)},
    **{"iq1_s": (256, 50), "iq1_m": (256, 56)},
}


def _fp8_as_bf16() -> NDArray[np.uint16]:
    """The bf16 bits of each E4M3 number. Moved into an fp16's place, it is 256 times too small."""
    bits = np.arange(256, dtype=np.uint16)
    values = ((bits & 128) << 8 | (bits & 127) << 7).view(np.float16).astype(np.float32) * 256
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _mxfp4_blocks(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """GGUF's blocks: an exponent, and then values i and i + 16 in byte i. `codes` has 2i and 2i + 1 there."""
    first, second = np.asarray(codes).view(np.uint64).reshape(-1, 2).T  # The halves of each block.
    low = np.uint64(0x0F0F0F0F0F0F0F0F)
    even = (first & low | (second & low) << 4).view(np.uint8)
    odd = (first >> 4 & low | second & ~low).view(np.uint8)
    pairs = odd.astype(np.uint16) << 8 | even
    return np.hstack([exponents[:, None], pairs.view(np.uint8).reshape(-1, 16)]).ravel()


@cache
def grid_of(dtype: str) -> NDArray[np.uint8]:
    """The codebook of an IQ1, IQ2 or IQ3 type, with each value as its place in the type's alphabet. Else empty."""
    if not dtype.startswith(("iq1", "iq2", "iq3")):
        return np.zeros(0, np.uint8)
    from gguf import quants

    quant = getattr(quants, dtype.upper())
    quant.init_grid()
    return np.asarray(np.searchsorted(quant.grid_map, quant.grid.ravel()), np.uint8)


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
    # If set, (period, start, count): of every `period` rows in the file, `count` from `start` on are ours.
    row_runs: tuple[int, int, int] | None = None
    is_fp8: bool = False  # Whether the file holds it in E4M3. `raw` widens that to bf16, which is exact.
    factor: float = 1.0  # Multiplies a matrix's values.
    # If set, the file holds only MXFP4's codes, and these are their blocks' exponents. `raw` joins them as GGUF does.
    exponents: "StoredTensor | None" = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], first_column=0)

    def rows(self, start: int, count: int) -> "StoredTensor":
        shape, size = (count, *self.shape[1:]), self.size_bytes // self.shape[0]
        if self.first_column is not None:
            return replace(self, shape=shape, first_column=self.first_column + start)
        exponents = self.exponents and self.exponents.rows(start, count)
        return replace(
            self, shape=shape, offset=self.offset + start * size, size_bytes=count * size, exponents=exponents
        )

    def item(self, index: int) -> "StoredTensor":
        """One of a stack, such as an expert's matrix."""
        size = self.size_bytes // self.shape[0]
        exponents = self.exponents and self.exponents.item(index)
        return replace(
            self, shape=self.shape[1:], offset=self.offset + index * size, size_bytes=size, exponents=exponents
        )

    def rows_of_each(self, period: int, start: int, count: int) -> "StoredTensor":
        """`count` rows of every `period`, such as a part of each head."""
        shape = (self.shape[0] // period * count, *self.shape[1:])
        exponents = self.exponents and self.exponents.rows_of_each(period, start, count)
        return replace(self, shape=shape, row_runs=(period, start, count), exponents=exponents)

    def _runs(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of the rows that `row_runs` picks."""
        if not self.row_runs:
            return values
        period, start, count = self.row_runs
        return values.reshape(self.shape[0] // count, period, -1)[:, start : start + count]

    def raw(self) -> NDArray[np.uint8]:
        """Maps just this tensor, so that loading never holds more than one tensor of the file in memory."""
        raw: NDArray[np.uint8] = np.memmap(self.path, np.uint8, "r", self.offset, self.size_bytes)
        if self.is_fp8:
            raw = _fp8_as_bf16()[raw].view(np.uint8)
        if self.first_column is not None:
            values = raw.view(f"u{BLOCKS[self.dtype][1]}").reshape(self.shape[1], -1).T[self.first_column :]
            return np.ascontiguousarray(self._runs(values)[: self.shape[0]]).view(np.uint8).ravel()
        if self.exponents:
            return _mxfp4_blocks(self._runs(raw).ravel(), self.exponents.raw())
        if self.row_runs:
            return self._runs(raw).ravel()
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


def safetensor(path: Path, data_offset: int, entry: Mapping[str, Any]) -> StoredTensor:
    """The tensor that an entry of a safetensors header describes."""
    start, end = entry["data_offsets"]
    tensor = StoredTensor(
        path, data_offset + start, end - start, entry["dtype"].lower(), tuple(map(int, entry["shape"]))
    )
    return replace(tensor, dtype="bf16", is_fp8=True) if tensor.dtype == "f8_e4m3" else tensor


def join_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replaces each pair of tensors X_blocks and X_scales, as gpt-oss has them, with one tensor X in MXFP4."""
    joined = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes, exponents = tensors[f"{name}_blocks"], tensors.get(f"{name}_scales")
        if not exponents or {codes.dtype, exponents.dtype} != {"u8"} or len(exponents.shape) < 2:
            continue
        if codes.shape == (*exponents.shape, 16):
            del joined[f"{name}_blocks"], joined[f"{name}_scales"]
            shape = (*exponents.shape[:-1], 32 * exponents.shape[-1])
            joined[name] = replace(codes, dtype="mxfp4", shape=shape, exponents=exponents)
    return joined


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
        tensors[name] = safetensor(path, 8 + length, entry)
    return tensors
