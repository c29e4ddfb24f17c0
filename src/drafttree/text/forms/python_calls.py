"""LFM's calls, which are a list in Python: `[f(key="text", n=1), g()]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from drafttree.text.forms.base import ListedCalls, as_object
from drafttree.text.forms.grammar_writer import GrammarWriter
from drafttree.text.forms.reader import Reader, Reading, Write
from drafttree.text.forms.transcript import Transcript
from drafttree.text.forms.values import as_json, escaped, read_nested
from drafttree.text.schema.lark import Lark
from drafttree.text.schema.nodes import Member
from drafttree.text.schema.strings import NO_QUOTES, PYTHON_QUOTES
from drafttree.text.schema.syntax import SPACE, Punctuation, Syntax

_KEYWORD = re.compile(r"[^\s=)][^=]*")
_PLAIN_RUNS = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPES = {"'": "'", "x": r"\u00", **{letter: "\\" + letter for letter in '"\\/bfnrtu'}}  # As JSON has them.


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{as_json(str(key))}: {_written(inner)}' for key, inner in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    return str(value) if value is None or isinstance(value, bool) else as_json(value)


def _read_string(reader: Reader, write: Write, quote: str) -> Reading[None]:
    write('"')
    while True:
        yield from reader.copy(_PLAIN_RUNS[quote], lambda piece: write(escaped(piece)))
        if (yield from reader.character()) == quote:
            write('"')
            return
        letter = yield from reader.character()
        write(_ESCAPES.get(letter) or escaped("\\" + letter))  # Python keeps a backslash that starts no escape.


class _Values(Syntax):
    quotes = key_quotes = PYTHON_QUOTES
    has_python_words = True


_VALUES = _Values()


class _Keywords(Syntax):
    key_quotes = NO_QUOTES
    unnamed_key = "/[a-zA-Z_][a-zA-Z0-9_.-]*/"

    @property
    def inner(self) -> Syntax:
        return _VALUES

    def punctuation(self, lark: Lark) -> Punctuation:
        return Punctuation(rf"/\({SPACE}/", "COMMA", rf"/{SPACE}\)/", '"(" ")"')

    def key(self, lark: Lark, name: str) -> str | None:
        return super().key(lark, name) if _KEYWORD.fullmatch(name) else None

    def member(self, lark: Lark, member: Member, value: str) -> str:
        return f'{member.key} "=" {value}'


@dataclass(frozen=True)
class PythonCalls(ListedCalls):
    def write_call(self, name: str, arguments: Any) -> str:
        return f"{name}({', '.join(f'{key}={_written(value)}' for key, value in as_object(arguments).items())})"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        return f"{writer.literal(name)} {writer.arguments(name, _Keywords())}"

    def read_call(self, out: Transcript) -> Reading[None]:
        reader = out.reader
        name = yield from out.tool_name()
        yield from reader.expect("(")
        out.start_call(name)
        out.write("{")
        strings = {quote: partial(_read_string, reader, out.write, quote) for quote in _PLAIN_RUNS}
        yield from reader.space()
        has_more = not (yield from reader.sees(")"))
        while has_more:
            out.write(as_json((yield from reader.text_closed_by("="))) + ": ")
            yield from read_nested(reader, out.write, strings)
            yield from reader.space()
            if has_more := bool((yield from reader.take(","))):
                out.write(", ")
                yield from reader.space()
        yield from reader.expect(")")
        out.write("}")


PYTHON = PythonCalls("<|tool_call_start|>", "<|tool_call_end|>")
