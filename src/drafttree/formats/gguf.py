"""The GGUF container: metadata, and where each tensor lies. No size in the file is trusted."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

from drafttree.errors import DamagedFile, DrafttreeError, first_line
from drafttree.formats.tensors import BLOCKS, INDEX_TYPES, StoredTensor

# By number. A dash is a number that is no longer in use.
TENSOR_TYPES = (  # noqa: SIM905
    "f32 f16 q4_0 q4_1 - - q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs iq2_xs iq3_xxs iq1_s iq4_nl iq3_s "
    "iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m bf16 q4_0_4_4 q4_0_4_8 q4_0_8_8 tq1_0 tq2_0 - - - mxfp4 nvfp4 q1_0"
).split()
FORK_TYPES = {133: "q6_0"}  # ik_llama.cpp puts it in the Q5_K_M files of narrow models.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9

# Several times what the largest vocabularies need. They bound the time and memory that a damaged count can cost.
MOST_HEADER_BYTES, MOST_VALUES, MOST_ENTRIES = 64 << 20, 3_000_000, 1 << 16

SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Gguf:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class Bytes(Protocol):
    """A file's contents, mapped or on the hub."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class UnsupportedType(DrafttreeError):
    """A file with a tensor type that we lack. Another quantization of the same model may do."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}; use a file with only {', '.join(BLOCKS).upper()}, such as its Q4_K_M or Q8_0 version."


def refuse_damaged(path: Path, reason: str) -> NoReturn:
    raise DamagedFile(path, f"The GGUF file {path} is truncated or damaged ({reason})")


class _Header:
    def __init__(self, path: Path, data: Bytes) -> None:
        self._path, self._data = path, data
        self._end = min(len(data), MOST_HEADER_BYTES)
        self._values_left = MOST_VALUES
        self.position = 0

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > self._end:
            refuse_damaged(self._path, f"its header has no room for the {size} bytes at offset {start}")
        return self._data[start : self.position]

    def integer(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, most: int, size: int = 8) -> int:
        count = self.integer(size)
        if count > most:
            refuse_damaged(self._path, f"it claims {count} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        """A vocabulary has some 100,000, so this loop calls no method of ours."""
        data, at, strings = self._data, self.position, []
        for _ in range(count):
            start = at + 8
            at = start + int.from_bytes(data[at:start], "little")
            if at > self._end:
                refuse_damaged(self._path, f"its header has no room for the {at - start} bytes at offset {start}")
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.position = at
        return strings

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self._values_left -= count
        if kind in SCALARS:
            form = f"<{count}{SCALARS[kind]}"
            return list(struct.unpack(form, self.take(struct.calcsize(form))))
        if kind == STRING:
            return self.strings(count)
        if kind != ARRAY or depth > 4:
            refuse_damaged(self._path, f"a value before offset {self.position} has the type {kind}")
        return [
            self.values(self.integer(4), self.count("items in a list", self._values_left), depth + 1)
            for _ in range(count)
        ]


def read_header(path: Path, data: Bytes) -> Gguf:
    header = _Header(path, data)
    if header.take(4) != b"GGUF":
        remedy = "give a .gguf file, or the folder that holds config.json and the weights"
        raise DamagedFile(path, f"{path} is not a GGUF file", remedy)
    if (version := header.integer(4)) not in (2, 3):
        raise DamagedFile(path, f"{path} has GGUF version {version}", "use a little-endian file of version 2 or 3")
    tensor_count, key_count = header.count("tensors", MOST_ENTRIES), header.count("keys", MOST_ENTRIES)
    metadata = {header.strings(1)[0]: header.values(header.integer(4), 1)[0] for _ in range(key_count)}
    entries = []
    for _ in range(tensor_count):
        name = header.take(header.count("bytes in a tensor's name", 1024)).decode(errors="replace")
        shape = tuple(reversed([header.integer() for _ in range(header.count("dimensions", 4, 4))]))
        if not shape and name.endswith(".bias"):  # ik_llama.cpp's converter leaves a single bias no dimensions.
            shape = (1,)
        entries.append((name, shape, header.integer(4), header.integer()))

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        refuse_damaged(path, f"its alignment is {alignment!r:.80}")
    start = end = -(-header.position // alignment) * alignment
    tensors = {}
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry[3]):
        dtype = _check_type(path, name, number)
        values, size = BLOCKS.get(dtype) or (1, INDEX_TYPES[dtype])
        if not shape or 0 in shape or shape[-1] % values or name in tensors:
            refuse_damaged(path, f"the tensor {name!r} has the shape {list(shape)}, or appears twice")
        if offset % alignment or not end <= start + offset:
            refuse_damaged(path, f"the tensor {name!r} lies at {offset}, out of line or inside another")
        tensor = tensors[name] = StoredTensor(path, start + offset, math.prod(shape) // values * size, dtype, shape)
        end = tensor.offset + tensor.size_bytes
    if tensors and end > len(data):
        refuse_damaged(path, f"its tensors need {end} bytes, and it has {len(data)}")
    return Gguf(metadata, tensors)


def _check_type(path: Path, name: str, number: int) -> str:
    dtype = TENSOR_TYPES[number] if number < len(TENSOR_TYPES) else FORK_TYPES.get(number, "-")
    if dtype not in BLOCKS and not (name == "d2t" and dtype in INDEX_TYPES):
        shown = dtype.upper().replace("-", f"type {number}")
        raise UnsupportedType(f"{path} stores {name!r} as {shown}, which is not supported")
    return dtype


def _read_file(path: Path) -> Gguf:
    try:
        if not path.stat().st_size:
            refuse_damaged(path, "it is empty")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return read_header(path, data)
    except OSError as error:
        raise DamagedFile(
            path, f"Cannot read {path} ({first_line(error)})", "restore it or download it again"
        ) from error


def shard_names(name: str) -> list[str]:
    """All parts of a model that is split over files, from the name of any one."""
    if not (match := SHARD.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}.gguf" for part in range(1, int(match[3]) + 1)]


def read_gguf(path: Path) -> Gguf:
    return join_parts(path, [_read_file(path.with_name(name)) for name in shard_names(path.name)])


def join_parts(path: Path, parts: list[Gguf]) -> Gguf:
    if (count := parts[0].metadata.get("split.count") or len(parts)) != len(parts):
        raise DrafttreeError(
            f"{path} is one of {count!r:.20} parts; keep them in one folder, named as in model-00001-of-00002.gguf."
        )
    return Gguf(parts[0].metadata, {name: tensor for part in parts for name, tensor in part.tensors.items()})
