"""Calls whose arguments are JSON: Qwen's, Llama 3's and Mistral's."""

import re
from dataclasses import dataclass
from typing import Any

from drafttree.text.forms.base import CallForm, ListedCalls
from drafttree.text.forms.grammar_writer import GrammarWriter
from drafttree.text.forms.reader import Malformed, Reader, Reading
from drafttree.text.forms.transcript import Transcript
from drafttree.text.forms.values import as_json, copy_json
from drafttree.text.schema.lark import either
from drafttree.text.schema.strings import literals_terminal

MOST_SPACE = 80  # Characters in one place of a call that has no opener.

_GAP = rf"[ \t\r\n]{{0,{MOST_SPACE}}}"
_BLANKS = re.compile(r"[ \t\r\n]*")
_ID = "[a-zA-Z0-9]{1,32}"  # Some models make up an id. It is passed over, as theirs repeat.
_ID_CHARACTERS = re.compile("[a-zA-Z0-9]*")


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else as_json(arguments)


def _head(name: str, key: str = "arguments") -> str:
    return f'{{"name": "{name}", "{key}": '


def _read_object(out: Transcript) -> Reading[None]:
    """Reads `{"name": "f", "arguments": {...}`."""
    yield from out.reader.expect('{"name": "')
    name = yield from out.tool_name()
    yield from out.reader.expect('", "arguments": ')
    out.start_call(name)
    yield from copy_json(out.reader, out.write)


@dataclass(frozen=True)
class JsonCalls(CallForm):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, with the object on a line of its own."""

    def write_call(self, name: str, arguments: Any) -> str:
        return f"\n{_head(name)}{_text(arguments)}}}\n"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        return " ".join([writer.literal("\n" + _head(name)), writer.arguments(name), writer.literal("}\n")])

    def read_call(self, out: Transcript) -> Reading[None]:
        yield from _read_object(out)
        yield from out.reader.expect("}")


@dataclass(frozen=True)
class JsonList(ListedCalls):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]`"""

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{_head(name)}{_text(arguments)}}}"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        return f'{writer.literal(_head(name))} {writer.arguments(name)} /, "id": "{_ID}"/? "}}"'

    def read_call(self, out: Transcript) -> Reading[None]:
        yield from _read_object(out)
        if (yield from out.reader.take(', "id": "')):
            yield from out.reader.run(_ID_CHARACTERS)
            yield from out.reader.expect('"')
        yield from out.reader.expect("}")


@dataclass(frozen=True)
class NamedJson(CallForm):
    """`[TOOL_CALLS]f[ARGS]{...}`"""

    has_ids: bool = False  # Whether `[CALL_ID]` and an id may follow the name.

    inner_markers = ("[ARGS]", "[CALL_ID]")

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{name}[ARGS]{_text(arguments)}"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        call_id = f"({writer.literal('[CALL_ID]')} /{_ID}/)?" if self.has_ids else ""
        return f"{writer.literal(name)} {call_id} {writer.literal('[ARGS]')} {writer.arguments(name)}"

    def read_call(self, out: Transcript) -> Reading[None]:
        name = yield from out.tool_name()
        if (yield from out.reader.take("[CALL_ID]")):
            yield from out.reader.run(_ID_CHARACTERS)
        yield from out.reader.expect("[ARGS]")
        out.start_call(name)
        yield from copy_json(out.reader, out.write)


def _bare_head(names: str) -> str:
    """A regex for the start of a call that has no opener, up to its arguments."""
    kind = f'(?:"type" ?:{_GAP}"function",{_GAP})?'
    return rf'\{{{_GAP}{kind}"name" ?:{_GAP}"({names})",{_GAP}"parameters" ?:'


def _read_gap(reader: Reader) -> Reading[None]:
    if len((yield from reader.run(_BLANKS))) > MOST_SPACE:
        raise Malformed


def _read_colon(reader: Reader) -> Reading[None]:
    yield from reader.take(" ")
    yield from reader.expect(":")
    yield from _read_gap(reader)


@dataclass(frozen=True)
class BareJson(CallForm):
    """`{"name": "f", "parameters": {...}}` as the whole answer. Any other JSON is content."""

    inner_markers = ("<|python_tag|>",)  # It may come first.
    is_parallel = False

    def shown_markers(self, has_tools: bool) -> tuple[str, ...]:
        return ()

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{_head(name, 'parameters')}{_text(arguments)}}}"

    def after_reasoning_rule(self, writer: GrammarWriter) -> str:
        structure, marker = writer.structure, self.inner_markers[0]
        if not structure.callable:
            return writer.document()
        call = either(self.call_rule(writer, name) for name in structure.callable)
        if marker in writer.lark.special:
            call = f"{writer.literal(marker)}? {call}"
        if structure.must_call:
            return call
        if structure.schema is not None:
            return either([call, writer.document()])
        # Until the head of a call is whole, the model may still be writing JSON of its own.
        head = _bare_head("|".join(map(re.escape, structure.callable)))
        prose = writer.lark.terminal(rf"/(?s:.+)/ & ~/\s*{head}(?s:.*)/")
        return f"{call} | {prose}?"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        """The lexer takes the longest match and never goes back, so the head is cut into terminals as its rival is.

        Prose is one terminal, and a document is many.
        """
        if writer.structure.schema is None and not writer.structure.must_call:
            head = rf"/\s{{0,{MOST_SPACE}}}{_bare_head(re.escape(name))}/ /[ \t\r\n]{{1,{MOST_SPACE}}}/?"
        else:
            words = ("type", "function", "name", name, "parameters")
            kind, function, key, tool, parameters = (writer.lark.terminal(literals_terminal([word])) for word in words)
            head = f"OPEN ({kind} COLON {function} COMMA)? {key} COLON {tool} COMMA {parameters} COLON"
        return f"{head} {writer.arguments(name)} CLOSE"

    def read_after_reasoning(self, out: Transcript) -> Reading[None]:
        reader = out.reader
        out.begin_content()
        yield from reader.space()
        yield from reader.take(*self.inner_markers)
        yield from reader.expect("{")
        yield from _read_gap(reader)
        if (yield from reader.take('"type"')):
            yield from _read_colon(reader)
            yield from reader.expect('"function",')
            yield from _read_gap(reader)
        yield from reader.expect('"name"')
        yield from _read_colon(reader)
        yield from reader.expect('"')
        name = yield from out.tool_name()
        yield from reader.expect('",')
        yield from _read_gap(reader)
        yield from reader.expect('"parameters"')
        yield from _read_colon(reader)
        out.start_call(name)
        yield from copy_json(reader, out.write)
        yield from _read_gap(reader)
        yield from reader.expect("}")
        out.end_call()


QWEN = JsonCalls("<tool_call>", "</tool_call>", joint="\n")
LLAMA = BareJson("")
MISTRAL_LIST = JsonList("[TOOL_CALLS]")
MISTRAL = NamedJson("[TOOL_CALLS]")
