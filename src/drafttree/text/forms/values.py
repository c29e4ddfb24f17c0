"""Readers that pass a value on as JSON while it arrives. `Transcript.end_call` checks the whole."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from drafttree.text.forms.reader import Malformed, Reader, Reading, Write

WORDS = {"True": "true", "False": "false", "None": "null"}

_WORD = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"\[\]{}]*')


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def escaped(text: str) -> str:
    """A text as it stands between JSON's quotes."""
    return as_json(text)[1:-1]


def read_word(reader: Reader, write: Write) -> Reading[None]:
    """A number, a boolean or null, in JSON's spelling or Python's."""
    word = yield from reader.run(_WORD)
    if not word:
        raise Malformed
    write(WORDS.get(word, word))


def read_raw_string(reader: Reader, write: Write, closer: str) -> Reading[None]:
    """A string without escapes, and its closer."""
    write('"')
    yield from reader.copy_until(closer, lambda piece: write(escaped(piece)))
    yield from reader.expect(closer)
    write('"')


def copy_json(reader: Reader, write: Write) -> Reading[None]:
    """An array or an object in JSON, as it is written."""
    if not (yield from reader.sees("{", "[")):
        raise Malformed
    depth = 0
    in_string = False
    while True:
        mark = yield from reader.character()
        write(mark)
        if mark == "\\":
            write((yield from reader.character()))
        elif mark == '"':
            in_string = not in_string
        else:
            depth += 1 if mark in "{[" else -1
            if not depth:
                return
        yield from reader.copy(_IN_STRING if in_string else _BETWEEN_STRINGS, write)


def read_nested(
    reader: Reader, write: Write, strings: Mapping[str, Callable[[], Reading[None]]], bare_keys: bool = False
) -> Reading[None]:
    """A value with JSON's brackets, commas and colons. `strings` reads the rest of a string after each quote."""
    brackets: list[str] = []
    mark = ""
    while True:
        at_key = bare_keys and mark in ("{", ",") and brackets[-1:] == ["{"]
        yield from reader.space()
        if at_key and not (yield from reader.sees("}", *strings)):
            write(as_json((yield from reader.text_closed_by(":"))) + ": ")
            mark = ":"
            continue
        mark = yield from reader.take(*strings, *"{}[],:")
        if not mark:
            yield from read_word(reader, write)
        elif mark in strings:
            yield from strings[mark]()
        else:
            write(f"{mark} " if mark in ",:" else mark)
            if mark in "{[":
                brackets.append(mark)
            elif not brackets:
                raise Malformed
            elif mark in "}]":
                brackets.pop()
        if not brackets:
            return
