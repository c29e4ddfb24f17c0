"""The records of a user's file, and how JSON and JSONL hold them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError, first_line

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
BLANK = re.compile(r"\s*")
LINE = re.compile(r".*\n|.+")


class Record(NamedTuple):
    """A value and the line where it starts, or the reason why that line holds none."""

    line: int
    value: Any = None
    error: str | None = None


class Ambiguous(dict[str, Any]):
    """A JSON object that gives `key` two values."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                ambiguous = Ambiguous(fields)
                ambiguous.key = key
                return ambiguous
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def lines(text: str) -> Iterator[str]:
    """Each line with its newline. Unlike `splitlines`, it keeps one at a time and breaks only at newlines."""
    return (match.group() for match in LINE.finditer(text))


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    return ((number, line.removesuffix("\n")) for number, line in enumerate(lines(text), 1) if line.strip())


def json_records(path: Path, text: str) -> Iterator[Record] | None:
    """The records of JSONL, of one array, or of objects that each take several lines. None if the text is not JSON."""
    suffix = path.suffix.lower()
    start = _skip(text, 0)
    if text.startswith("[", start):
        try:
            return _array(text, start)
        except (ValueError, RecursionError) as error:
            if suffix == ".json" and _first_line_is_broken(text):
                line = getattr(error, "lineno", 1)
                raise DrafttreeError(f"{path}, line {line}: Not valid JSON ({_cause(error)}); mend it.") from error
    if text.startswith("{", start) and _first_line_is_broken(text) and _holds_only_values(text):
        return _values(text, start, separator="", end="")
    if suffix in JSON_SUFFIXES or _is_jsonl(text):
        return (_json_line(number, line) for number, line in filled_lines(text))
    return None


def _first_line_is_broken(text: str) -> bool:
    return _json_line(*next(filled_lines(text))).error is not None


def _is_jsonl(text: str) -> bool:
    """Whether a file that is not named as JSON holds JSONL, perhaps with some broken lines."""
    total = braced = objects = others = 0
    for number, line in filled_lines(text):
        total += 1
        opening = line.lstrip()[0]
        if opening in '{["':
            is_valid = _json_line(number, line).error is None
            braced += opening == "{"
            objects += is_valid and opening == "{"
            others += is_valid and opening != "{"
    if not objects:
        return others == total
    return braced + others == total or 2 * (objects + others) > total


def _cause(error: Exception) -> str:
    return getattr(error, "msg", first_line(error))


def _json_line(number: int, line: str) -> Record:
    try:
        return Record(number, DECODER.decode(line))
    except (ValueError, RecursionError) as error:
        return Record(number, error=f'Not valid JSON ({_cause(error)}); write the line as {{"prompt": "..."}}.')


def _array(text: str, start: int) -> Iterator[Record]:
    """The items of an array. An array of token ids or of messages is one record."""
    items = json.loads(text, object_hook=_role_in)  # Checks the syntax, without keeping the objects.
    if items and all(type(item) is int or item is Ellipsis for item in items):
        return _values(text, start, separator="", end="")
    return _values(text, start + 1, separator=",", end="]")


def _role_in(fields: dict[str, Any]) -> object:
    """Stands in for an object: `...` for a message, and None for any other."""
    return ... if any(key.strip().lower() == "role" for key in fields) else None


def _holds_only_values(text: str) -> bool:
    try:
        return all(_values(text, 0, separator="", end=""))
    except (ValueError, RecursionError):
        return False


def _values(text: str, at: int, separator: str, end: str) -> Iterator[Record]:
    """The JSON values from offset `at` to the character `end`, or to the end of the text if that is empty."""
    line = 1
    counted = 0
    at = _skip(text, at)
    while text[at : at + 1] != end:
        line += text.count("\n", counted, at)
        counted = at
        value, at = DECODER.raw_decode(text, at)
        yield Record(line, value)
        at = _skip(text, at)
        if text.startswith(separator, at):
            at = _skip(text, at + len(separator))


def _skip(text: str, at: int) -> int:
    blank = BLANK.match(text, at)
    return blank.end() if blank else at
