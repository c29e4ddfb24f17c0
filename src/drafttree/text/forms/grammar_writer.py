"""The parts from which a form builds the grammar of an answer: free text, a document, and a tool's arguments."""

from collections.abc import Mapping

from drafttree.errors import DrafttreeError
from drafttree.structure import Schema, Structure
from drafttree.text.forms.transcript import ArgumentTypes
from drafttree.text.schema.keywords import Document
from drafttree.text.schema.lark import ANY_TEXT, Lark, compile_error, quoted, without
from drafttree.text.schema.nodes import Node, Object
from drafttree.text.schema.rules import write_schema
from drafttree.text.schema.syntax import JSON, PUNCTUATION, Syntax

OBJECT = {"type": "object"}


def argument_types(root: Node) -> ArgumentTypes:
    """The types that each key's value may have, in any of the shapes of a tool's arguments."""
    shapes = [shape for shape in root.shapes if isinstance(shape, Object)]
    types: dict[str | None, frozenset[str]] = {}
    for shape in shapes:
        for member in (*shape.required, *shape.optional, *shape.others):
            types[member.name] = types.get(member.name, frozenset()) | member.value.types
    return types


class GrammarWriter:
    def __init__(self, structure: Structure, special: Mapping[str, int], check_each: bool) -> None:
        """`check_each` compiles each schema alone too, so that an error can name the one that is to blame."""
        self.structure = structure
        self.lark = Lark(PUNCTUATION, special)
        self.literal = self.lark.literal
        self.warnings: list[str] = []
        self.types: dict[str, ArgumentTypes] = {}
        self._check_each = check_each

    def until(self, rule: str, marker: str) -> str:
        """Defines a rule for any text, up to and with the marker. That text is also a terminal, named like the rule.

        It may not spell the marker in ordinary tokens, which a reader of the text could not tell from the real one.
        """
        text = rule.upper()
        if marker in self.lark.special:
            self.lark.lines += [f"{rule}: {text}? {self.literal(marker)}", f"{text}: /(?s:.+)/ & {without(marker)}"]
        else:
            self.lark.lines += [f"{rule}[lazy]: {ANY_TEXT} {quoted(marker)}", f"{text}: /(?s:.+)/"]
        return rule

    def document(self) -> str:
        """The rule for an answer that fits `response_format`."""
        assert self.structure.schema is not None
        return self._schema(Document(self.structure.schema, "response_format", self.structure.strict), JSON)[0]

    def arguments(self, name: str, syntax: Syntax = JSON) -> str:
        """The rule for a tool's arguments. One that is not strict never fails the request: at worst, it takes any."""
        strict, title = name in self.structure.strict_tools, f"The tool {name}"
        try:
            rule, root = self._schema(Document(self.structure.callable[name], title, strict), syntax, OBJECT)
        except DrafttreeError as error:
            if strict:
                raise
            self.warnings.append(f"{error} Until then, its arguments may be any object.")
            rule, root = self._schema(Document(OBJECT, title, strict), syntax)
        self.types[name] = argument_types(root)
        return rule

    def _schema(self, document: Document, syntax: Syntax, *more: Schema) -> tuple[str, Node]:
        try:
            if self._check_each:
                alone = Lark(PUNCTUATION, self.lark.special)
                if reason := compile_error(alone.source(write_schema(alone, document, syntax, *more)[0])):
                    raise DrafttreeError(f"{document.title} cannot be enforced ({reason}); simplify it.")
            written = write_schema(self.lark, document, syntax, *more)
        except RecursionError:
            raise DrafttreeError(f"{document.title} cannot be enforced, as it nests too deeply; flatten it.") from None
        if document.left_out:
            keywords = ", ".join(document.left_out)
            self.warnings.append(f"{document.title} has keywords that are not enforced: {keywords}.")
        return written
