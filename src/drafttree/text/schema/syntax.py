"""How values are spelled. This is JSON's way, and the forms of calls that have another derive from it."""

from collections.abc import Sequence
from typing import NamedTuple

from drafttree.text.schema.lark import Lark, either
from drafttree.text.schema.nodes import Member, Node
from drafttree.text.schema.strings import JSON_QUOTES, Quoting, literals_terminal

# JSON may be compact, spaced or indented. The space is bounded, so that a model cannot pad for ever.
SPACE = r"( |(\r?\n){1,2}[ \t]{0,64})?"
PUNCTUATION = [
    rf"OPEN: /\{{{SPACE}/",
    rf"CLOSE: /{SPACE}\}}/",
    rf"OPEN_LIST: /\[{SPACE}/",
    rf"CLOSE_LIST: /{SPACE}\]/",
    f"COMMA: /,{SPACE}/",
    "COLON: / ?: ?/",
]


class Punctuation(NamedTuple):
    """The symbols around and between an object's members."""

    open: str
    comma: str
    close: str
    empty: str  # A whole object that can have no member.


class Syntax:
    quotes: Sequence[Quoting] = JSON_QUOTES
    key_quotes: Sequence[Quoting] = JSON_QUOTES
    unnamed_key = ""  # A terminal that a key must match, if the schema does not name it.
    has_python_words = False  # Whether True, False and None are allowed too.

    @property
    def inner(self) -> "Syntax":
        """The syntax of the items and members of an array or object."""
        return self

    def punctuation(self, lark: Lark) -> Punctuation:
        return Punctuation("OPEN", "COMMA", "CLOSE", '"{" "}"')

    def key(self, lark: Lark, name: str) -> str | None:
        """The symbols for a key that the schema names. None if it cannot be written."""
        return lark.terminal(literals_terminal([name], self.key_quotes))

    def member(self, lark: Lark, member: Member, value: str) -> str:
        return f"{member.key} COLON {value}"

    def value(self, lark: Lark, options: list[tuple[str, str]], node: Node, root: Node) -> str:
        """The body of a node's rule, from the type and the symbols of each of its shapes."""
        return either(symbols for _, symbols in options)


JSON = Syntax()
