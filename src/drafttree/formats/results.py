"""The results of a batch, which a later run can take up where an earlier one stopped.

Version 1 is JSONL, with one record for each entry of the input, in its order. A record has `format_version`, the
entry's `line` and any `id`, a `fingerprint` of its prompt and settings, and then the result's fields or an `error`. The
first releases wrote neither version nor fingerprint.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry
from drafttree.formats.writing import lock, writing

VERSION = 1
REMEDY = "name another --output, or remove it."

Record = dict[str, Any]


class Results:
    """Writes each record as soon as all before it are written."""

    def __init__(self, entries: Sequence[Entry], settings: str, write: Callable[[bytes], None]) -> None:
        self._entries, self._settings, self._write = entries, settings, write
        self._ready: dict[int, Record] = {}
        self.written = 0
        self.errors: list[str] = []

    def _header(self, index: int) -> Record:
        entry = self._entries[index]
        fingerprint = hashlib.sha256(json.dumps([self._settings, entry.prompt]).encode()).hexdigest()[:16]
        identity = {} if entry.id is None else {"id": entry.id}
        return {"line": entry.line, **identity, "format_version": VERSION, "fingerprint": fingerprint}

    def _count(self, record: Record) -> None:
        self.written += 1
        if "error" in record:
            self.errors.append(f"line {record['line']}: {record['error']}")

    def put(self, index: int, record: Record) -> None:
        self._ready[index] = self._header(index) | record
        while self.written in self._ready:
            record = self._ready.pop(self.written)
            self._write(json.dumps(record).encode() + b"\n")
            self._count(record)

    def resume(self, file: BinaryIO, path: Path) -> None:
        """Counts the records that are there. A last one that was cut short goes; anything else is refused."""
        whole = 0
        for number, line in enumerate(file, 1):
            if self.written == len(self._entries):
                raise DrafttreeError(f"{path} already holds more results than the input has prompts; {REMEDY}")
            expected = self._header(self.written)
            opening = json.dumps({"line": expected["line"]}).encode()[:-1] + b","
            if not line.endswith(b"\n") and line[: len(opening)] == opening[: len(line)]:
                file.truncate(whole)
                return
            self._count(_check(line, expected, f"{path}, line {number}"))
            whole += len(line)


def _check(line: bytes, expected: Record, place: str) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or "line" not in record or not record.keys() & {"text", "error"}:
        raise DrafttreeError(f"{place} already holds data that is no result of ours; {REMEDY}")
    if record.get("format_version", VERSION) != VERSION:
        raise DrafttreeError(f"{place} has format version {record['format_version']!r:.20}; upgrade drafttree.")
    found = {"fingerprint": expected["fingerprint"], **record}
    differs = any(json.dumps(found.get(key)) != json.dumps(expected.get(key)) for key in ("line", "id", "fingerprint"))
    if differs or not line.endswith(b"\n"):
        raise DrafttreeError(f"{place} already holds a result for another prompt, model or settings; {REMEDY}")
    return record


def _to_standard_output(data: bytes) -> None:
    print(data.decode(), end="", file=sys.stdout, flush=True)


@contextmanager
def open_results(path: Path | None, entries: Sequence[Entry], settings: str) -> Iterator[Results]:
    """`settings` spells whatever decides the answers, beside the prompts. Without a path, they are printed."""
    if path is None:
        yield Results(entries, settings, _to_standard_output)
        return

    def write(data: bytes) -> None:
        with writing(path):
            while data:
                data = data[os.write(descriptor, data) :]

    with writing(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        results = Results(entries, settings, write)
        if path.is_file():  # A pipe or a terminal has no past.
            lock(descriptor, path)
            with writing(path), path.open("r+b") as file:
                results.resume(file, path)
        yield results
    finally:
        os.close(descriptor)
