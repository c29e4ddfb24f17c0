"""The values that a schema allows, as a graph of nodes. It has cycles where the schema is recursive."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Node:
    """A place for a value, which may have any of these shapes."""

    is_free: bool  # Whether every value fits.
    shapes: list["Shape"] = field(default_factory=list)
    possible: bool = False  # Whether any finite value fits.

    @property
    def types(self) -> frozenset[str]:
        return frozenset(shape.type for shape in self.shapes if shape.possible)


class Scalar(NamedTuple):
    type: str  # As JSON Schema names it.
    symbol: str

    @property
    def possible(self) -> bool:
        return True


class Array(NamedTuple):
    first: list[Node]  # As in prefixItems.
    rest: Node
    least: int
    most: int | None
    type: str = "array"

    @property
    def possible(self) -> bool:
        needed = [*self.first, self.rest][: self.least]
        return (self.most is None or self.least <= self.most) and all(node.possible for node in needed)


class Member(NamedTuple):
    key: str  # Its symbols in the grammar.
    value: Node
    name: str | None = None


class Object(NamedTuple):
    required: list[Member]
    optional: list[Member]
    others: list[Member]  # Each stands for any number of keys that the schema does not name.
    least: int
    most: int | None
    type: str = "object"

    @property
    def possible(self) -> bool:
        named = len(self.required) + sum(member.value.possible for member in self.optional)
        enough = named >= self.least or any(member.value.possible for member in self.others)
        room = self.most is None or max(self.least, len(self.required)) <= self.most
        return enough and room and all(member.value.possible for member in self.required)


Shape = Scalar | Array | Object
