"""Writes records as CSV or TSV."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

DELIMITERS = {".csv": ",", ".tsv": "\t"}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in DELIMITERS


def as_table(path: Path, records: Sequence[Mapping[str, Any]]) -> bytes:
    """A header and a row for each record, in UTF-8. The suffix of `path` decides the delimiter."""
    delimiter = DELIMITERS[path.suffix.lower()]
    columns = list(dict.fromkeys(key for record in records for key in record))
    rows: list[list[Any]] = [columns, *([record.get(column) for column in columns] for record in records)]
    text = "".join(delimiter.join(_cell(value, delimiter) for value in row) + "\r\n" for row in rows)
    return text.encode(errors="backslashreplace")


def _cell(value: Any, delimiter: str) -> str:
    """Text as it is, and other values as JSON. Python 3.10's csv.writer fails on text with a zero byte."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if any(character in text for character in f'{delimiter}"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text
