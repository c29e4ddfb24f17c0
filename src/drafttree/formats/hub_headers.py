"""Reads the headers of weight files that are still on the hub, by range requests."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from drafttree.errors import DamagedFile, DrafttreeError, first_line
from drafttree.formats.gguf import Gguf, join_parts, read_header, shard_names
from drafttree.formats.gguf_tags import model_files, tag_of
from drafttree.formats.hub_cache import Snapshot
from drafttree.formats.hub_client import NoRanges, read_range
from drafttree.formats.tensors import StoredTensor, safetensor

# Each request asks for as much again as has been read, within these limits. A large vocabulary takes some 10 MB.
LEAST_REQUEST_BYTES, MOST_REQUEST_BYTES = 128 << 10, 4 << 20
MOST_SAFETENSORS_HEADER_BYTES = 100_000_000  # The format's own limit.


class UncheckedDownload(UserWarning):
    """Weights are about to be downloaded, though their headers could not be read."""


class RemoteFile:
    """A file on the hub that can be sliced like bytes. It keeps all up to the furthest slice, so it suits headers."""

    def __init__(self, snapshot: Snapshot, file: str, size_bytes: int) -> None:
        self.path = Path(f"{snapshot.repository}:{file}")  # For messages.
        self.snapshot = snapshot
        self.file = file
        self._size_bytes = size_bytes
        self._head = b""

    def __len__(self) -> int:
        return self._size_bytes

    def __getitem__(self, span: slice) -> bytes:
        held = len(self._head)
        if held < span.stop and held < self._size_bytes:
            ahead = min(max(held, LEAST_REQUEST_BYTES), MOST_REQUEST_BYTES)
            self._head += self.read(held, min(span.stop + ahead, self._size_bytes))
        return self._head[span]

    def read(self, start: int, stop: int) -> bytes:
        return read_range(self.snapshot, self.file, start, stop)


@dataclass(frozen=True)
class RemoteTensor(StoredTensor):
    """A tensor on the hub. GGUF keeps a few settings, such as RoPE's factors, in small tensors."""

    file: RemoteFile = field(kw_only=True)

    def raw(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.file.read(self.offset, self.offset + self.size_bytes), np.uint8)


@dataclass(frozen=True)
class RemoteGguf:
    """A GGUF model on the hub, split or not."""

    snapshot: Snapshot
    listing: Mapping[str, int]  # The bytes of each file in the repository.
    file: str

    @property
    def name(self) -> str:
        return f"{self.snapshot.repository}:{tag_of(self.file, self.listing)}"

    @property
    def path(self) -> Path:
        """For messages."""
        return Path(f"{self.snapshot.repository}:{self.file}")

    @property
    def size_bytes(self) -> int:
        return sum(self.listing[part] for part in shard_names(self.file))

    def others(self) -> list["RemoteGguf"]:
        """The repository's other models that have all their parts."""
        files = (file for file in model_files(self.listing) if file not in shard_names(self.file))
        return [replace(self, file=file) for file in files if self.listing.keys() >= set(shard_names(file))]

    def read(self) -> Gguf:
        return join_parts(self.path, [self._read_part(part) for part in shard_names(self.file)])

    def _read_part(self, part: str) -> Gguf:
        file = RemoteFile(self.snapshot, part, self.listing[part])
        header = read_header(file.path, file)
        tensors = {name: RemoteTensor(**vars(tensor), file=file) for name, tensor in header.tensors.items()}
        return Gguf(header.metadata, dict(tensors))


def read_remote_safetensors(file: RemoteFile) -> dict[str, StoredTensor]:
    length = int.from_bytes(file[:8], "little")
    try:
        if length > min(len(file) - 8, MOST_SAFETENSORS_HEADER_BYTES):
            raise ValueError(f"its header claims {length} bytes")
        header = json.loads(file[8 : 8 + length])
        header.pop("__metadata__", None)
        tensors: dict[str, StoredTensor] = {
            name: RemoteTensor(**vars(safetensor(file.path, 8 + length, entry)), file=file)
            for name, entry in header.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedFile(file.path, f"The weights file {file.path} is damaged ({first_line(error)})") from error
    return tensors


@contextmanager
def reading_headers(repository: str) -> Iterator[None]:
    """Wraps a check of headers. A mirror that serves no ranges ends the check, and damage is not the cache's."""
    try:
        yield
    except NoRanges as error:
        message = f"Downloading {repository} before checking that it can run here: {error}"
        warnings.warn(message, UncheckedDownload, stacklevel=2)
    except DamagedFile as damage:
        if damage.path.exists():  # A small file in the cache, which can be repaired.
            raise
        raise DrafttreeError(
            f"{damage.problem}. That is the hub's own copy; use another revision or another model."
        ) from damage
