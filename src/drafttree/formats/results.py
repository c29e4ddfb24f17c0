"""The results of a batch, which a later run can take up where an earlier one stopped.

Version 3 is JSONL, with one record for each entry of the input, in its order. A record has `format_version`, the
entry's `line`, any `id` and its other columns, a `fingerprint`, and then the result's fields or an `error`. The
fingerprint covers the prompt, the command's settings and the entry's, and the drafting where that decides the text.

Version 2 left the drafting out. Version 1 also had no other columns, and applied no settings of an entry. Version 0 had
neither version nor fingerprint. One file may mix versions.

A run appends, and puts the file in order at its end. A killed one may leave a redone line last, and its old error.
"""

import dataclasses
import hashlib
import json
import os
import stat
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.decoding import read_bytes
from drafttree.formats.export import as_table, is_table
from drafttree.formats.prompts import Entry
from drafttree.formats.writing import lock, write_whole, writing
from drafttree.params import Result

VERSION = 3
OPENING = b'{"line": '  # The first bytes of every record.
REMEDY = "name another --output, or remove it."
RESERVED = {"line", "id", "format_version", "fingerprint", "error", *(f.name for f in dataclasses.fields(Result))}

ResultRecord = dict[str, Any]
Drafting = Callable[[Entry], object]  # The method and drafter as JSON values, or None if the entry's text ignores them.


class Results:
    """Knows which entries are left, and writes each one's record as soon as all before it are written."""

    def __init__(
        self, entries: Sequence[Entry], settings: str, drafting: Drafting | None, write: Callable[[bytes], None]
    ) -> None:
        self._entries = entries
        self._settings = settings
        self._drafting = drafting
        self._write = write
        self._ready: dict[int, ResultRecord] = {}
        self.left = deque(range(len(entries)))  # The indices of the entries that have no record yet.
        self.errors: list[str] = []

    @property
    def written(self) -> int:
        return len(self._entries) - len(self.left)

    def put(self, index: int, record: ResultRecord) -> None:
        self._ready[index] = self._header(index) | record
        while self.left and self.left[0] in self._ready:
            record = self._ready.pop(self.left[0])
            self._write(_encoded(record))
            self.left.popleft()
            if "error" in record:
                self.errors.append(f"line {record['line']}: {record['error']}")

    def resume(self, stored: Sequence[ResultRecord], path: Path) -> None:
        """Keeps the stored results. Entries that failed, or that have no record, are left to do."""
        done = self._matched(stored, path)
        self.left = deque(index for index in self.left if index not in done)
        older = [self._entries[index] for index, record in sorted(done.items()) if _version(record) < 2]
        if lacking := [entry for entry in older if entry.overrides or entry.columns]:
            names = dict.fromkeys(name for entry in lacking for name in (*entry.overrides, *entry.columns))
            warnings.warn(
                f"{path} keeps {len(lacking)} results of an earlier release, which ignored {', '.join(names)}. The "
                f"first is for line {lacking[0].line}. Delete their lines from that file to have them done again.",
                stacklevel=2,
            )

    def in_order(self, stored: Sequence[ResultRecord], path: Path) -> list[ResultRecord]:
        """One record for each entry, with today's line number and columns. The errors of earlier runs are gone."""
        done = self._matched(stored, path)
        failed = [record for record in stored if "error" in record]
        errors = iter(failed[len(failed) - len(self.errors) :])
        records = []
        for index, entry in enumerate(self._entries):
            if index not in done:
                records.append(next(errors))
            elif (version := _version(done[index])) >= 2:
                records.append(done[index] | self._header(index, version))
            else:
                records.append(done[index] | {"line": entry.line})
        return records

    def _fingerprint(self, entry: Entry, version: int) -> str:
        parts: list[object] = [self._settings, entry.prompt]
        if version >= 2 and entry.overrides:
            parts.append(entry.overrides)
        if version >= 3 and self._drafting and (drafting := self._drafting(entry)):
            parts.append({"drafting": drafting})
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def _header(self, index: int, version: int = VERSION) -> ResultRecord:
        entry = self._entries[index]
        header: ResultRecord = {"line": entry.line} if entry.id is None else {"line": entry.line, "id": entry.id}
        for name, value in entry.columns.items():
            column = name
            while column in RESERVED or (column != name and column in entry.columns):
                column = f"input_{column}"
            header[column] = value
        return header | {"format_version": version, "fingerprint": self._fingerprint(entry, version)}

    def _matched(self, stored: Sequence[ResultRecord], path: Path) -> dict[int, ResultRecord]:
        """The stored results, by the index of their entry. Refuses a result that belongs to none.

        Mending a file can move its lines, so a result goes to an entry with its id and fingerprint: on the same line if
        there is one, and otherwise the first that is free.
        """
        waiting = {number: record for number, record in enumerate(stored, 1) if "error" not in record}
        if len(waiting) > len(self._entries):
            raise DrafttreeError(f"{path} already holds more results than the input has prompts; {REMEDY}")
        done: dict[int, ResultRecord] = {}
        for same_line in (True, False):
            for version in sorted({_version(record) for record in waiting.values()}, reverse=True):
                if version or same_line:
                    self._match(waiting, done, version, same_line)
        if waiting:
            raise DrafttreeError(
                f"{path}, line {min(waiting)} already holds a result for another prompt, model or settings; "
                "delete that line to have it done again, or name another --output."
            )
        return done

    def _match(
        self, waiting: dict[int, ResultRecord], done: dict[int, ResultRecord], version: int, same_line: bool
    ) -> None:
        """Moves the results of one version that fit a free entry from `waiting` to `done`."""

        def key(line: Any, identity: Any, fingerprint: Any) -> str:
            return json.dumps([line if same_line else None, identity, fingerprint])

        free: defaultdict[str, deque[int]] = defaultdict(deque)
        for index, entry in enumerate(self._entries):
            if index not in done and (version or not entry.error):
                free[key(entry.line, entry.id, self._fingerprint(entry, version) if version else None)].append(index)
        for number, record in list(waiting.items()):
            indices = free.get(key(record["line"], record.get("id"), record.get("fingerprint")))
            if indices and _version(record) == version:
                done[indices.popleft()] = waiting.pop(number)


def _version(record: ResultRecord) -> int:
    return int(record.get("format_version", 0))


def _encoded(record: ResultRecord) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _read(path: Path) -> tuple[list[ResultRecord], int]:
    """The records of a file and the bytes that they take, without a last one that was cut short."""
    data = read_bytes(path)
    *lines, rest = data.split(b"\n")
    if rest[: len(OPENING)] != OPENING[: len(rest)]:
        raise _foreign(f"{path}, line {len(lines) + 1}")
    records = [_decoded(line, f"{path}, line {number}") for number, line in enumerate(lines, 1)]
    return records, len(data) - len(rest)


def _foreign(place: str) -> DrafttreeError:
    return DrafttreeError(f"{place} already holds data that is no result of ours; {REMEDY}")


def _decoded(line: bytes, place: str) -> ResultRecord:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or "line" not in record or not record.keys() & {"text", "error"}:
        raise _foreign(place)
    if record.get("format_version", 0) not in range(VERSION + 1):
        raise DrafttreeError(f"{place} has format version {record['format_version']!r:.20}; upgrade drafttree.")
    if "error" in record and "fingerprint" not in record and not record.keys() <= {"line", "id", "error"}:
        raise _foreign(place)
    return record


def _to_standard_output(data: bytes) -> None:
    print(data.decode(), end="", file=sys.stdout, flush=True)


def journal_of(path: Path) -> Path:
    """The file that keeps a batch's results. A table is made from JSONL beside it."""
    if not is_table(path):
        return path
    if path.is_file():
        with writing(path), path.open("rb") as file:
            if file.read(len(OPENING)) == OPENING:  # Earlier releases wrote JSONL under any name.
                return path
    return path.with_name(f"{path.name}.jsonl")


@contextmanager
def open_results(
    path: Path | None, entries: Sequence[Entry], settings: str, drafting: Drafting | None = None
) -> Iterator[Results]:
    """`settings` spells whatever decides the answers, beside the entries. Without a path, they are printed."""
    if path is None:
        yield Results(entries, settings, drafting, _to_standard_output)
        return
    journal = journal_of(path)
    table = path if journal != path else None
    if table and not journal.exists():
        _check_table(table, [])

    def write(data: bytes) -> None:
        with writing(journal):
            while data:
                data = data[os.write(descriptor, data) :]

    with writing(journal):
        descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        results = Results(entries, settings, drafting, write)
        if not journal.is_file():  # A pipe or a terminal has no past.
            yield results
            return
        lock(descriptor, journal)
        if not os.fstat(descriptor).st_nlink:
            raise DrafttreeError(f"Another run has just written {journal}; repeat the command.")
        stored, size = _read(journal)
        results.resume(stored, journal)
        if table:
            _check_table(table, stored)
        with writing(journal):
            os.ftruncate(descriptor, size)
        if table:
            with writing(table):
                table.resolve().unlink(missing_ok=True)  # A kill would leave it behind the journal.
        try:
            yield results
            if stored and not results.left:
                _put_in_order(journal, results)
        finally:
            if table and (records := _read(journal)[0]):
                write_whole(table.resolve(), as_table(table, records))
    finally:
        os.close(descriptor)


def _check_table(table: Path, stored: Sequence[ResultRecord]) -> None:
    """Refuses a table that holds anything but the stored results, such as a user's notes on them."""
    if table.exists() and (not table.is_file() or read_bytes(table) not in (b"", as_table(table, stored))):
        raise DrafttreeError(f"{table} already holds data that this batch did not write; {REMEDY}")


def _put_in_order(path: Path, results: Results) -> None:
    stored, _ = _read(path)
    data = b"".join(map(_encoded, results.in_order(stored, path)))
    if data != b"".join(map(_encoded, stored)):
        with writing(path):
            mode = stat.S_IMODE(path.stat().st_mode)
            write_whole(path.resolve(), data)
            path.chmod(mode)
