"""Writes the nodes of a schema as rules of a grammar."""

from drafttree.errors import DrafttreeError
from drafttree.structure import Schema
from drafttree.text.schema.keywords import Document
from drafttree.text.schema.lark import Lark, either, repeat
from drafttree.text.schema.members import any_order
from drafttree.text.schema.nodes import Array, Member, Node, Object, Scalar, Shape
from drafttree.text.schema.shapes import Shapes
from drafttree.text.schema.syntax import Syntax


def write_schema(lark: Lark, document: Document, syntax: Syntax, *more: Schema) -> tuple[str, Node]:
    """Adds the rules for values that fit the document and any further schemas. Returns the first rule and its node."""
    nodes = Shapes(lark, document).read([document.root, *more], syntax)
    root = next(iter(nodes))
    if not root.possible:
        raise DrafttreeError(f"{document.title} cannot be enforced, since no value fits it; loosen its conditions.")
    return _Writer(lark, {node: its for node, its in nodes.items() if node.possible}).write(), root


class _Writer:
    def __init__(self, lark: Lark, nodes: dict[Node, Syntax]) -> None:
        self._lark = lark
        self._syntaxes = nodes
        self._root = next(iter(nodes))
        self._names = {node: lark.rule(self._body(node)) if _is_scalar(node) else lark.new_name() for node in nodes}

    def write(self) -> str:
        for node, name in self._names.items():
            if not _is_scalar(node):
                self._lark.lines.append(f"{name}: {self._body(node)}")
        return self._names[self._root]

    def _body(self, node: Node) -> str:
        syntax = self._syntaxes[node]
        options = [(shape.type, self._shape(shape, syntax)) for shape in node.shapes if shape.possible]
        return syntax.value(self._lark, options, node, self._root)

    def _shape(self, shape: Shape, syntax: Syntax) -> str:
        if isinstance(shape, Array):
            return self._array(shape)
        return self._object(shape, syntax) if isinstance(shape, Object) else shape.symbol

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

    def _object(self, shape: Object, syntax: Syntax) -> str:
        marks = syntax.punctuation(self._lark)

        def written(members: list[Member]) -> list[str]:
            possible = (member for member in members if member.value.possible)
            return [syntax.member(self._lark, member, self._names[member.value]) for member in possible]

        required, optional, others = map(written, (shape.required, shape.optional, shape.others))
        if shape.most == 0 or not (required or optional or others):
            return marks.empty
        other = self._lark.rule(either(others)) if others else None
        if required or optional:
            least = max(0, shape.least - len(required))
            spare = None if shape.most is None else shape.most - len(required)
            members = any_order(self._lark, marks, required, optional, other, least, spare)
        else:
            more = repeat(f"{marks.comma} {other}", max(0, shape.least - 1), shape.most and shape.most - 1)
            members = f"{other} {more} {marks.close}"
        return f"{marks.open} {members}" if required or shape.least else f"{marks.open} ({members} | {marks.close})"


def _is_scalar(node: Node) -> bool:
    return all(isinstance(shape, Scalar) for shape in node.shapes)
