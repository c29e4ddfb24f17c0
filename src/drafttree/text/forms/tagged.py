"""Calls with a tag for each argument: the XML of Qwen3.5, Qwen3-Coder and Nemotron 3, and GLM's.

A string stands between its tags as it is, and any other value as JSON. So only the schema tells 5 from "5". Where it
allows both, a text that reads as the other type is of that type.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

from drafttree.text.forms.base import CallForm, as_object
from drafttree.text.forms.grammar_writer import GrammarWriter, argument_types
from drafttree.text.forms.reader import Malformed, Reading
from drafttree.text.forms.transcript import Transcript, parsed_json
from drafttree.text.forms.values import WORDS, as_json, copy_json, read_raw_string, read_word
from drafttree.text.schema.keywords import TYPES
from drafttree.text.schema.lark import ANY_TEXT, Lark, either, quoted
from drafttree.text.schema.nodes import Member, Node, Object
from drafttree.text.schema.numbers import ANY_INTEGER, ANY_NUMBER
from drafttree.text.schema.strings import NO_QUOTES
from drafttree.text.schema.syntax import JSON, Punctuation, Syntax

_WORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
_NUMBERS = {"integer": ANY_INTEGER, "number": ANY_NUMBER}
_BRACKETS = {"array": "[", "object": "{"}


@dataclass(frozen=True)
class TaggedCalls(CallForm):
    """A call is its name between two tags, a key and a value between two tags each for every argument, and an end."""

    name_tags: ClassVar[tuple[str, str]]
    key_tags: ClassVar[tuple[str, str]]
    value_tags: ClassVar[tuple[str, str]]
    end: ClassVar[str]
    gap: ClassVar[str]  # What is written after the name and after each value...
    gap_rule: ClassVar[str]  # ...and what may be.

    def write_call(self, name: str, arguments: Any) -> str:
        parts = [name.join(self.name_tags)]
        for key, value in as_object(arguments).items():
            text = value if isinstance(value, str) else as_json(value)
            parts.append(str(key).join(self.key_tags) + text.join(self.value_tags))
        return self.gap.join([*parts, self.end])

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        arguments = writer.arguments(name, _Arguments(self))
        return f"{writer.literal(name.join(self.name_tags))} {self.gap_rule} {arguments}"

    def read_call(self, out: Transcript) -> Reading[None]:
        reader = out.reader
        yield from reader.expect(self.name_tags[0].lstrip())
        name = yield from out.tool_name()
        yield from reader.expect(self.name_tags[1])
        yield from reader.space()
        if not (yield from reader.sees(self.key_tags[0], self.end.rstrip() or self.closer)):
            raise Malformed
        out.start_call(name)
        out.write("{")
        types, comma = out.tools[name], ""
        while (yield from reader.take(self.key_tags[0])):
            key = yield from reader.text_closed_by(self.key_tags[1])
            out.write(f"{comma}{as_json(key)}: ")
            if self.value_tags[0]:
                yield from reader.space()
                yield from reader.expect(self.value_tags[0])
            yield from self._read_value(out, types.get(key) or types.get(None) or TYPES)
            yield from reader.space()
            comma = ", "
        yield from reader.expect(self.end.rstrip())
        out.write("}")

    def _read_value(self, out: Transcript, types: frozenset[str]) -> Reading[None]:
        """Reads a value and its closing tag."""
        reader, closer = out.reader, self.value_tags[1]
        if "string" not in types:
            yield from (copy_json if (yield from reader.sees("{", "[")) else read_word)(reader, out.write)
            yield from reader.expect(closer)
            return
        words = {word + closer: WORDS.get(word, word) for kind in types & _WORDS.keys() for word in _WORDS[kind]}
        words[closer.lstrip()] = '""'  # One line break may serve both tags.
        starts = [_BRACKETS[kind] for kind in types & _BRACKETS.keys()]
        if types & _NUMBERS.keys():
            starts += "-0123456789"
        if found := (yield from reader.take(*words)):
            out.write(words[found])
        elif (yield from reader.sees(*starts)):
            text = yield from reader.text_closed_by(closer)
            out.write(text if _is_other_type(text, types) else as_json(text))
        else:
            yield from read_raw_string(reader, out.write, closer)


def _is_other_type(text: str, types: frozenset[str]) -> bool:
    if text[0] in _BRACKETS.values():
        return parsed_json(text) is not None
    return any(re.fullmatch(_NUMBERS[kind].strip("/"), text) for kind in types & _NUMBERS.keys())


class _Arguments(Syntax):
    key_quotes = NO_QUOTES
    unnamed_key = r"/[^<>\n]+/"

    def __init__(self, form: TaggedCalls) -> None:
        self._form = form
        self._values = _Values(form.value_tags[1])

    @property
    def inner(self) -> Syntax:
        return self._values

    def punctuation(self, lark: Lark) -> Punctuation:
        end = lark.literal(self._form.end) or '""'
        return Punctuation("", "", end, end)

    def key(self, lark: Lark, name: str) -> str | None:
        return super().key(lark, name) if name and self._form.key_tags[1] not in name else None

    def member(self, lark: Lark, member: Member, value: str) -> str:
        form = self._form
        before = lark.literal(form.key_tags[0])
        after = lark.closer(form.key_tags[1]) if member.name is None else lark.literal(form.key_tags[1])
        opener = f"{form.gap_rule} {lark.literal(form.value_tags[0])}" if form.value_tags[0] else ""
        return f"{before} {member.key} {after} {opener} {value} {form.gap_rule}"


class _Values(Syntax):
    """An argument's value, with its closing tag."""

    quotes = NO_QUOTES
    has_python_words = True

    def __init__(self, closer: str) -> None:
        self._closer = closer

    @property
    def inner(self) -> Syntax:
        return JSON

    def value(self, lark: Lark, options: list[tuple[str, str]], node: Node, root: Node) -> str:
        closer, short_closer = self._closer, self._closer.lstrip()
        types = _types_as_read(root)[node]
        if node.is_free:
            strings = ANY_TEXT
        elif "string" in node.types:
            strings = either(symbols for kind, symbols in options if kind == "string")
            strings += "".join(f" & ~({rival})" for rival in _rivals(types))
        else:
            strings = ""
        closed = []
        if strings and short_closer != closer:
            closed.append(lark.closed_by(f'({strings} & "")', short_closer))
            strings += f" & ~({quoted(short_closer)} {ANY_TEXT})"
        if strings:
            closed.append(lark.closed_by(strings, closer))
        for kind, symbols in [] if node.is_free else options:
            if kind == "string":
                continue
            # The lexer never goes back, so a scalar that a string could rival is one terminal with its closer.
            is_rivalled = strings and kind not in _BRACKETS and lark.is_terminal(symbols)
            closed.append(lark.closed_by(symbols, closer) if is_rivalled else f"{symbols} {lark.closer(closer)}")
        return either(closed)


@lru_cache(1)
def _types_as_read(root: Node) -> dict[Node, frozenset[str]]:
    """For each value of the arguments, the types that the parser will choose among. It knows only the key."""
    by_key = argument_types(root)
    types: dict[Node, frozenset[str]] = {}
    for shape in root.shapes:
        if isinstance(shape, Object):
            for member in (*shape.required, *shape.optional, *shape.others):
                types[member.value] = types.get(member.value, frozenset()) | by_key[member.name]
    return types


def _rivals(types: frozenset[str]) -> list[str]:
    """Terminals for the texts that read as one of these types, and so are not strings."""
    rivals = [either(map(quoted, words)) for kind, words in _WORDS.items() if kind in types]
    rivals += [number for kind, number in _NUMBERS.items() if kind in types]
    return rivals + [f"{quoted(bracket)} {ANY_TEXT}" for kind, bracket in _BRACKETS.items() if kind in types]


@dataclass(frozen=True)
class XmlCalls(TaggedCalls):
    """`<function=f><parameter=key>value</parameter></function>`, with each tag and value on a line of its own."""

    name_tags = ("\n<function=", ">")
    key_tags = ("<parameter=", ">\n")
    value_tags = ("", "\n</parameter>")
    end = "</function>\n"
    gap = "\n"
    gap_rule = r'"\n"'
    inner_markers = ("</parameter>", "</function>")


@dataclass(frozen=True)
class GlmCalls(TaggedCalls):
    """`f<arg_key>key</arg_key><arg_value>value</arg_value>`. Some models break the line between the tags."""

    name_tags = ("", "")
    key_tags = ("<arg_key>", "</arg_key>")
    value_tags = ("<arg_value>", "</arg_value>")
    end = ""
    gap = ""
    gap_rule = r"/\n{1,2}/?"
    inner_markers = (*key_tags, *value_tags)


XML = XmlCalls("<tool_call>", "</tool_call>", joint="\n")
GLM = GlmCalls("<tool_call>", "</tool_call>", joint="\n")
