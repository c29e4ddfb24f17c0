"""Writes the nodes of a schema as rules of a grammar."""

from drafttree.errors import DrafttreeError
from drafttree.structure import Schema
from drafttree.text.schema.keywords import Document
from drafttree.text.schema.lark import Lark, either, repeat
from drafttree.text.schema.members import any_order
from drafttree.text.schema.shapes import Array, Member, Node, Object, Shapes

# JSON may be compact, spaced or indented. The space is bounded, so that a model cannot pad for ever.
_SPACE = r"( |(\r?\n){1,2}[ \t]{0,64})?"
PUNCTUATION = [
    rf"OPEN: /\{{{_SPACE}/",
    rf"CLOSE: /{_SPACE}\}}/",
    rf"OPEN_LIST: /\[{_SPACE}/",
    rf"CLOSE_LIST: /{_SPACE}\]/",
    f"COMMA: /,{_SPACE}/",
    "COLON: / ?: ?/",
]


def write_schema(lark: Lark, document: Document, *more: Schema) -> str:
    """Adds the rules for values that fit the document and any further schemas. Returns the first rule's name."""
    nodes = Shapes(lark, document).read([document.root, *more])
    if not nodes[0].possible:
        raise DrafttreeError(f"{document.title} cannot be enforced, since no value fits it; loosen its conditions.")
    return _Writer(lark, [node for node in nodes if node.possible]).write()


class _Writer:
    def __init__(self, lark: Lark, nodes: list[Node]) -> None:
        self._lark = lark
        self._names = {node: self._name(node) for node in nodes}

    def _name(self, node: Node) -> str:
        symbols = [shape for shape in node.shapes if isinstance(shape, str)]
        return self._lark.rule(either(symbols)) if symbols == node.shapes else self._lark.new_name()

    def write(self) -> str:
        for node, name in self._names.items():
            if not all(isinstance(shape, str) for shape in node.shapes):
                shapes = [shape for shape in node.shapes if isinstance(shape, str) or shape.possible]
                self._lark.lines.append(f"{name}: {either(map(self._shape, shapes))}")
        return next(iter(self._names.values()))

    def _shape(self, shape: str | Array | Object) -> str:
        if isinstance(shape, Array):
            return self._array(shape)
        return self._object(shape) if isinstance(shape, Object) else shape

    def _array(self, array: Array) -> str:
        nodes, most = [*array.first, array.rest], array.most
        impossible = next((index for index, node in enumerate(nodes) if not node.possible), None)
        if impossible is not None:
            most = impossible if most is None else min(most, impossible)
        if most == 0:
            return "OPEN_LIST CLOSE_LIST"

        listed = (array.first or [array.rest])[:most]
        items = ""
        if most is None or most > len(listed):
            more = f"COMMA {self._names[array.rest]}"
            items = repeat(more, max(0, array.least - len(listed)), most and most - len(listed))
        for index, node in reversed(list(enumerate(listed))):
            items = self._lark.rule(f"{'COMMA' if index else ''} {self._names[node]} {items}")
            if index >= array.least:
                items += "?"
        return f"OPEN_LIST {items} CLOSE_LIST"

    def _members(self, members: list[Member]) -> list[str]:
        return [f"{key} COLON {self._names[value]}" for key, value in members if value.possible]

    def _object(self, shape: Object) -> str:
        required, optional, others = map(self._members, (shape.required, shape.optional, shape.others))
        if shape.most == 0 or not (required or optional or others):
            return '"{" "}"'
        other = self._lark.rule(either(others)) if others else None
        if required or optional:
            spare = None if shape.most is None else shape.most - len(required)
            members = any_order(self._lark, required, optional, other, max(0, shape.least - len(required)), spare)
        else:
            more = repeat(f"COMMA {other}", max(0, shape.least - 1), shape.most and shape.most - 1)
            members = f"{other} {more} CLOSE"
        return f"OPEN {members}" if required or shape.least else f"OPEN ({members} | CLOSE)"
