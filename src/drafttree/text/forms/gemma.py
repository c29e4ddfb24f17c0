"""Gemma 4's calls: `call:f{key:<|"|>text<|"|>,n:1}`. Keys are bare, and strings have no escapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from drafttree.text.forms.base import CallForm, as_object
from drafttree.text.forms.grammar_writer import GrammarWriter
from drafttree.text.forms.reader import Malformed, Reading
from drafttree.text.forms.transcript import Transcript
from drafttree.text.forms.values import as_json, read_nested, read_raw_string
from drafttree.text.schema.lark import Lark, either, quoted
from drafttree.text.schema.nodes import Member, Node
from drafttree.text.schema.strings import NO_QUOTES
from drafttree.text.schema.syntax import Syntax

QUOTE = '<|"|>'

_BARE_KEY = re.compile(r"[^\s:}<][^:]*")  # Any other key is written as a string.


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = (key if _BARE_KEY.fullmatch(key) else _written(key) for key in map(str, value))
        members = (f"{key}:{_written(inner)}" for key, inner in zip(keys, value.values(), strict=True))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else as_json(value)


def _string_rule(lark: Lark, body: str) -> str:
    return f"{lark.literal(QUOTE)} {lark.closed_by(body, QUOTE)}"


class _Syntax(Syntax):
    quotes = key_quotes = NO_QUOTES
    unnamed_key = r"/[^\s:,{}<][^:,{}\n]*/"
    has_python_words = True  # The template writes None.

    def key(self, lark: Lark, name: str) -> str | None:
        if QUOTE in name:
            return None
        return super().key(lark, name) if _BARE_KEY.fullmatch(name) else _string_rule(lark, quoted(name))

    def member(self, lark: Lark, member: Member, value: str) -> str:
        return f"{member.key} /: ?/ {value}"

    def value(self, lark: Lark, options: list[tuple[str, str]], node: Node, root: Node) -> str:
        return either(_string_rule(lark, symbols) if kind == "string" else symbols for kind, symbols in options)


@dataclass(frozen=True)
class GemmaCalls(CallForm):
    inner_markers = (QUOTE,)
    has_preface = False  # The template would put it after the results, and end the model's turn there.

    def write_call(self, name: str, arguments: Any) -> str:
        return f"call:{name}{_written(as_object(arguments))}"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        return f"{writer.literal(f'call:{name}')} {writer.arguments(name, _Syntax())}"

    def read_call(self, out: Transcript) -> Reading[None]:
        reader = out.reader
        yield from reader.expect("call:")
        name = yield from out.tool_name()
        if not (yield from reader.sees("{")):
            raise Malformed
        out.start_call(name)
        strings = {QUOTE: lambda: read_raw_string(reader, out.write, QUOTE)}
        yield from read_nested(reader, out.write, strings, bare_keys=True)


GEMMA = GemmaCalls("<|tool_call>", "<tool_call|>")
