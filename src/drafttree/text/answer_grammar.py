"""Writes the grammar of a whole answer: its reasoning, then a document, calls or prose."""

import json
import re
from collections.abc import Mapping
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.structure import Structure
from drafttree.text.calls import ToolCallFormat, bare_head
from drafttree.text.output_parser import END_THINK, THINK, Thinking
from drafttree.text.schema.keywords import Document
from drafttree.text.schema.lark import Lark, compile_error, either, on_deep_stack
from drafttree.text.schema.rules import PUNCTUATION, write_schema
from drafttree.text.schema.strings import literals_terminal

ANY_TEXT = "/(?s:.*)/"
OBJECT = {"type": "object"}


def write_grammar(
    structure: tuple[Any, ...], call_format: tuple[Any, ...], thinking: Thinking, special: Mapping[str, int]
) -> tuple[str, list[str]]:
    """A grammar that llguidance accepts, and warnings that name what it leaves out. This runs in a worker.

    The first two arguments are the fields of a `Structure` and a `ToolCallFormat`.
    `special` has the ids of the markers that are special tokens.
    """

    def write(check_each: bool) -> tuple[str, list[str]]:
        writer = _Writer(Structure(*structure), ToolCallFormat(*call_format), special, check_each)
        return writer.source(thinking), writer.warnings

    def write_checked() -> tuple[str, list[str]]:
        source, warnings = write(check_each=False)
        if compile_error(source):  # Finding the schema that is to blame takes longer.
            source, warnings = write(check_each=True)
            if reason := compile_error(source):
                raise DrafttreeError(f"The schemas cannot be enforced together ({reason}); send fewer or simpler ones.")
        return source, warnings

    return on_deep_stack(write_checked)


class _Writer:
    def __init__(
        self, structure: Structure, call_format: ToolCallFormat, special: Mapping[str, int], check_each: bool
    ) -> None:
        self._structure, self._call_format, self._special, self._check_each = (
            structure,
            call_format,
            special,
            check_each,
        )
        self._lark = Lark(PUNCTUATION)
        self.warnings: list[str] = []

    def source(self, thinking: Thinking) -> str:
        answer = self._lark.rule(self._answer())
        if thinking == "no":
            return self._lark.source(answer)
        thought = rf"{self._until('thought', END_THINK)} /[ \n]{{1,2}}/?"
        if thinking == "may":
            thought = f"({self._literal(THINK)} {thought})?"
        return self._lark.source(f"{thought} {answer}")

    def _literal(self, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, self._special))})", text) if self._special else [text]
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts if part
        )

    def _until(self, rule: str, marker: str) -> str:
        """Defines a rule for any text, up to and with the marker. That text is also a terminal, named like the rule.

        It may not spell the marker in ordinary tokens, which a reader of the text could not tell from the real one.
        """
        text, quoted = rule.upper(), json.dumps(marker)
        if marker in self._special:
            self._lark.lines.append(f"{rule}: {text}? {self._literal(marker)}")
            self._lark.lines.append(f"{text}: /(?s:.+)/ & ~({ANY_TEXT} {quoted} {ANY_TEXT})")
        else:
            self._lark.lines += [f"{rule}[lazy]: {ANY_TEXT} {quoted}", f"{text}: /(?s:.+)/"]
        return rule

    def _schema(self, document: Document, *more: Any) -> str:
        try:
            if self._check_each:
                alone = Lark(PUNCTUATION)
                if reason := compile_error(alone.source(write_schema(alone, document, *more))):
                    raise DrafttreeError(f"{document.title} cannot be enforced ({reason}); simplify it.")
            rule = write_schema(self._lark, document, *more)
        except RecursionError:
            raise DrafttreeError(f"{document.title} cannot be enforced, as it nests too deeply; flatten it.") from None
        if document.left_out:
            self.warnings.append(
                f"{document.title} has keywords that are not enforced: {', '.join(document.left_out)}."
            )
        return rule

    def _arguments(self, name: str) -> str:
        """One tool that is not strict never fails the request. At worst, it takes any object."""
        strict, title = name in self._structure.strict_tools, f"The tool {name}"
        try:
            return self._schema(Document(self._structure.callable[name], title, strict), OBJECT)
        except DrafttreeError as error:
            if strict:
                raise
            self.warnings.append(f"{error} Until then, its arguments may be any object.")
            return self._schema(Document(OBJECT, title, strict))

    def _answer(self) -> str:
        structure, call_format = self._structure, self._call_format
        options = [self._calls() if call_format.opener else self._bare_call()] if structure.callable else []
        if structure.must_call:
            return self._literal(call_format.opener) + f" {options[0]}"
        if structure.schema is not None:
            document = self._schema(Document(structure.schema, "response_format", structure.strict))
            return either([*(f"{self._literal(call_format.opener)} {calls}" for calls in options), document])
        if call_format.opener:
            return f"{self._until('preface', call_format.opener)} {options[0]} | PREFACE?"
        # Until the head of a call is whole, the model may still be writing JSON of its own.
        head = bare_head("|".join(map(re.escape, structure.callable)))
        prose = self._lark.terminal(rf"/(?s:.+)/ & ~/\s*{head}(?s:.*)/")
        return f"{options[0]} | {prose}?"

    def _calls(self) -> str:
        """What follows the opener."""
        call_format, literal = self._call_format, self._literal
        call = self._lark.rule(
            either(
                f"{literal(call_format.before + name + call_format.between)} "
                f"{self._arguments(name)} {literal(call_format.after)}"
                for name in self._structure.callable
            )
        )
        more = (
            f"({literal(call_format.separator)} {call})*" if self._structure.parallel and call_format.separator else ""
        )
        return f"{literal(call_format.lead)} {call} {more} {literal(call_format.closer)}"

    def _bare_call(self) -> str:
        """A call without an opener, which may still begin with its marker.

        The lexer takes the longest match and never goes back, so the head is cut into terminals as its rival is.
        Prose is one terminal, and a document is many.
        """
        structure, marker = self._structure, self._call_format.markers[0]

        def head(name: str) -> str:
            if structure.schema is None and not structure.must_call:
                return rf"/\s{{0,80}}{bare_head(re.escape(name))}/ /[ \t\r\n]{{1,80}}/?"
            kind, function, key, tool, parameters = (
                self._lark.terminal(literals_terminal([text]))
                for text in ("type", "function", "name", name, "parameters")
            )
            return f"OPEN ({kind} COLON {function} COMMA)? {key} COLON {tool} COMMA {parameters} COLON"

        calls = either(f"{head(name)} {self._arguments(name)} CLOSE" for name in structure.callable)
        return f"{self._literal(marker)}? {calls}" if marker in self._special else calls
