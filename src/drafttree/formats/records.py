"""Users' files, as people save them: JSONL, a JSON array, CSV or text, in UTF-8, UTF-16 or UTF-32."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError, first_line

JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
DELIMITERS = ",;\t"
TITLE_LINES = 10  # The most that may stand above a table's header.
MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
BLANK = re.compile(r"\s*")


class Record(NamedTuple):
    """A value and the line where it starts, or the reason why that line holds none."""

    line: int
    value: Any = None
    error: str | None = None


class Row(dict[str, Any]):
    """Of a table. Its values are the cells that are not empty."""


def read_user_text(path: Path) -> str:
    """Line ends become newlines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DrafttreeError(f"Cannot read {path} ({error.strerror}); give a text file that exists.") from error
    encoding = next((name for name, marks in MARKS.items() if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:  # UTF-16 without a mark, where ASCII has a zero byte on one side.
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    remedy = "save it as text in UTF-8."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise DrafttreeError(f"{path}, line {line}: this is not valid {encoding.upper()}; {remedy}") from error
    if "\0" in text or (encoding[-2:] in ("le", "be") and 8 * data.count(0) < len(data) and "\n" not in text):
        line = data[: data.find(0)].count(b"\n") + 1
        raise DrafttreeError(f"{path}, line {line}: there is a zero byte, as in a binary file; {remedy}")
    # Files that were joined have a mark at the start of each.
    return re.sub("^\ufeff", "", re.sub("\r\n?", "\n", text), flags=re.MULTILINE)


def parse_records(path: Path, text: str, keys: Collection[str]) -> list[Record] | None:
    """None if it is plain text. A table's header is the first row that has one of `keys`, in any letter case."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        lines = [_json_line(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if (whole := _json_document(text, lines)) is not None:
            return whole
        if suffix == ".json" and lines and lines[0].error and text.lstrip()[0] == "[":
            return [_json_line(1, text, strict=path)]
        kinds = {type(record.value) for record in lines}
        opens = text.lstrip().startswith('{"')
        if suffix in JSON_SUFFIXES or opens or kinds <= {str, list} or any(_has_key(r.value, keys) for r in lines):
            return lines
    return _table(path, text, keys)


def _has_key(value: Any, keys: Collection[str]) -> bool:
    return isinstance(value, dict) and any(key.strip().lower() in keys for key in value)


def _json_line(number: int, line: str, strict: Path | None = None) -> Record:
    try:
        return Record(number, json.loads(line))
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", first_line(error))
        if strict:
            raise DrafttreeError(
                f"{strict}, line {getattr(error, 'lineno', 1)}: Not valid JSON ({cause}); mend it."
            ) from error
        return Record(number, error=f'Not valid JSON ({cause}); write the line as {{"prompt": "..."}}.')


def _values(text: str, at: int, separator: str, end: str) -> Iterator[Record]:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while text[(at := _skip(text, at)) : at + 1] != end:
        line, counted = line + text.count("\n", counted, at), at
        value, at = decoder.raw_decode(text, at)
        yield Record(line, value)
        at = _skip(text, at)
        at += len(separator) * text.startswith(separator, at)


def _skip(text: str, at: int) -> int:
    blank = BLANK.match(text, at)
    return blank.end() if blank else at


def _json_document(text: str, lines: list[Record]) -> list[Record] | None:
    """One array, or objects that each take several lines. An array of token ids or of messages is one prompt."""
    start = _skip(text, 0)
    try:
        if text.startswith("[", start):
            items = json.loads(text)
            if items and all(type(item) is int or _has_key(item, ("role",)) for item in items):
                return [Record(lines[0].line, items)]
            return list(_values(text, start + 1, ",", "]"))
        return list(_values(text, start, "", "")) if text.startswith("{", start) and lines[0].error else None
    except (ValueError, RecursionError):
        return None


def _rows(text: str, delimiter: str, first_line: int) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = first_line + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(line, error=f'Not valid CSV ({error}); put the cell in quotes, and write a quote in it as "".')
        else:
            if any(cell.strip() for cell in cells):
                yield Record(line, cells)


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower() for row in _rows(line, delimiter, 1) for cell in row.value or ()]


def _table(path: Path, text: str, keys: Collection[str]) -> list[Record] | None:
    """Without a table's suffix, only a header of several names marks a table."""
    is_named, lines = path.suffix.lower() in TABLE_SUFFIXES, text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    headers = [
        (index, delimiter, names)
        for index in filled[: TITLE_LINES + 1 if is_named else 2]
        for delimiter in DELIMITERS
        if not set(names := _names(lines[index], delimiter)).isdisjoint(keys)
        if is_named or (len(names) > 1 and not any(" " in name for name in names))
    ]
    if not headers:
        if is_named and filled:
            raise DrafttreeError(
                f"{path}, line {filled[0] + 1}: no header says which column holds the prompts; "
                f"name it one of: {', '.join(keys)}."
            )
        return [] if is_named else None
    # A title may be just the word "Prompt", so a header with more names wins. One name leaves the delimiter open.
    index, _, names = min(headers, key=lambda header: (sum(map(bool, header[2])) == 1, header[0]))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise DrafttreeError(f"{path}, line {index + 1}: two columns are named {twice[0]!r}; rename one.")
    readings = [
        [_named(row, names) for row in _rows("\n".join(lines[index + 1 :]), delimiter, index + 2)]
        for at, delimiter, own in headers
        if (at, own) == (index, names)
    ]
    return min(readings, key=lambda records: sum(record.error is not None for record in records))


def _named(row: Record, names: list[str]) -> Record:
    if row.error:
        return row
    if any(row.value[len(names) :]):
        cause = f"The row has {len(row.value)} cells and the header {len(names)}"
        return Record(row.line, error=f"{cause}; put a cell that holds the delimiter in quotes.")
    return Record(row.line, Row((name, cell) for name, cell in zip(names, row.value, strict=False) if name and cell))
