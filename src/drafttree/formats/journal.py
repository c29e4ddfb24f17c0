"""Measurements on disk, one line each, so that an interrupted study resumes.

Version 1 is JSONL: a header with `format_version` and `identity`, then a `key` and its `record` on each line.
"""

import json
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line

VERSION = 1


def _differs(stored: Any, wanted: Any) -> bool:
    """A field that only one of them has, because a later release added it, counts only if it is set."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        shared = any(_differs(stored[key], wanted[key]) for key in stored.keys() & wanted.keys())
        return shared or any({**stored, **wanted}[key] for key in stored.keys() ^ wanted.keys())
    if isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        return any(map(_differs, stored, wanted))
    return bool(stored != wanted)


class Journal:
    def __init__(self, path: Path, identity: dict[str, Any], defaults: dict[str, Any] | None = None) -> None:
        """Refuses a file whose measurements were made under another `identity`.

        `defaults` fills in, for parts of the identity, the fields that were added after the file was written.
        """
        self._defaults = json.loads(json.dumps(defaults or {}))
        self._path = path
        self.records: dict[str, dict[str, Any]] = {}
        data = path.read_bytes() if path.exists() else b""
        whole = data[: data.rfind(b"\n") + 1]  # A kill may have cut the last line short.
        if data:
            self._read(whole, json.loads(json.dumps(identity)))
            with path.open("r+b") as file:
                file.truncate(len(whole) if self.records else 0)  # A header alone is replaced.
        if not self.records:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append({"format_version": VERSION, "identity": identity})

    def _read(self, data: bytes, identity: dict[str, Any]) -> None:
        remedy = "name another --output folder."
        try:
            header, *lines = map(json.loads, data.splitlines())
            if header["format_version"] != VERSION:
                raise DrafttreeError(f"{self._path} has format version {header['format_version']}; upgrade drafttree.")
            stored = header["identity"]
            stored |= {key: fields | stored[key] for key, fields in self._defaults.items()}
            changed = [key for key, value in stored.items() if _differs(value, identity.get(key))]
            self.records = {line["key"]: line["record"] for line in lines}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DrafttreeError(f"{self._path} is damaged ({first_line(error)}); {remedy}") from error
        if changed and self.records:
            raise DrafttreeError(f"{self._path} holds a study with other {' and '.join(changed)}; {remedy}")

    def _append(self, line: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def add(self, key: str, record: dict[str, Any]) -> None:
        self._append({"key": key, "record": record})
        self.records[key] = record
