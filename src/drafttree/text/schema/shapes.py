"""Works out the values that a schema allows, as nodes."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.structure import Schema
from drafttree.text.schema.keywords import Conjunction, Document, constants_of, count_limits, types_of, values_of
from drafttree.text.schema.lark import Lark, either
from drafttree.text.schema.nodes import Array, Member, Node, Object, Shape
from drafttree.text.schema.scalars import Scalars
from drafttree.text.schema.strings import ESCAPED_ASCII, literals_terminal, string_terminal
from drafttree.text.schema.syntax import Syntax

MOST_KEY_PATTERNS = 4  # Each subset of them is a kind of key.
MOST_COMPARED_BRANCHES = 64


def _as_schema(constant: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    members = {name: {"const": value} for name, value in constant.items()}
    return {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}


class Shapes:
    def __init__(self, lark: Lark, document: Document) -> None:
        self._lark, self._document, self._scalars = lark, document, Scalars(lark, document)
        self._nodes: dict[tuple[frozenset[frozenset[int]], Syntax], Node] = {}
        self._found: list[tuple[Node, list[Conjunction], Syntax]] = []

    def read(self, schemas: Sequence[Schema], syntax: Syntax) -> dict[Node, Syntax]:
        """Every node that a value for these schemas can reach, its own first, and the syntax that it is written in."""
        self._node(schemas, syntax)
        for node, ways, its_syntax in self._found:  # It grows meanwhile.
            node.shapes = list(self._shapes(ways, its_syntax))
        nodes = {node: its_syntax for node, _, its_syntax in self._found}

        changed = True
        while changed:
            changed = False
            for node in reversed(nodes):
                if not node.possible and any(shape.possible for shape in node.shapes):
                    node.possible = changed = True

        if any(map(self._may_overlap, self._document.one_ofs.copy())):
            self._document.cannot_enforce("oneOf", "branches that a value may fit at once", minor=True)
        return nodes

    def _node(self, schemas: Sequence[Schema | bool], syntax: Syntax) -> Node:
        ways = self._document.alternatives(schemas)
        key = frozenset(frozenset(map(id, way)) for way in ways), syntax
        if key not in self._nodes:
            self._nodes[key] = Node(is_free=() in ways)
            self._found.append((self._nodes[key], ways, syntax))
        return self._nodes[key]

    def _constants(self, way: Conjunction) -> list[Any] | None:
        listed = constants_of(way)
        return listed and [value for value in listed if self._scalars.fits(value, way)]

    def _shapes(self, ways: list[Conjunction], syntax: Syntax) -> Iterator[Shape]:
        scalars = []
        for way in ways:
            constants = self._constants(way)
            if constants is None:
                yield from self._scalars.symbols(way, syntax)
                yield from self._containers(way, syntax)
            for value in constants or ():
                if isinstance(value, list | dict):
                    yield from self._containers((*way, _as_schema(value)), syntax)
                else:
                    scalars.append(value)
        yield from self._scalars.constants(scalars, syntax)

    def _containers(self, way: Conjunction, syntax: Syntax) -> Iterator[Array | Object]:
        if "array" in types_of(way):
            yield self._array(way, syntax)
        if "object" in types_of(way):
            yield from self._object(way, syntax)

    def _array(self, way: Conjunction, syntax: Syntax) -> Array:
        def item(index: int) -> Node:
            lists = [(part.get("prefixItems", ()), part.get("items", True)) for part in way]
            return self._node([first[index] if index < len(first) else rest for first, rest in lists], syntax.inner)

        listed = max(map(len, values_of(way, "prefixItems")), default=0)
        return Array([item(index) for index in range(listed)], item(listed), *count_limits(way, "Items"))

    def _value_schemas(self, way: Conjunction, name: str | None, patterns: Sequence[str]) -> list[Schema | bool]:
        """What the value must fit, for a key that has this name and matches these patterns."""
        schemas = []
        for part in way:
            matching = [schema for pattern, schema in part.get("patternProperties", {}).items() if pattern in patterns]
            if name in part.get("properties", ()):
                matching.append(part["properties"][name])
            schemas += matching or [part.get("additionalProperties", True)]
        return schemas

    def _named_schemas(self, way: Conjunction, name: str) -> list[Schema | bool]:
        patterns = [pattern for table in values_of(way, "patternProperties") for pattern in table]
        return self._value_schemas(way, name, [pattern for pattern in patterns if self._scalars.matches(pattern, name)])

    def _object(self, way: Conjunction, syntax: Syntax) -> Iterator[Object]:
        least, most = count_limits(way, "Properties")
        required = dict.fromkeys(name for names in values_of(way, "required") for name in names)
        listed = dict.fromkeys(name for table in values_of(way, "properties") for name in table)
        is_open = not listed or bool(values_of(way, "additionalProperties")) or least > len(listed | required)

        key_ways = self._document.alternatives([{"type": "string"}, *values_of(way, "propertyNames")])
        key_lists = [self._constants(key_way) for key_way in key_ways]
        free_ways = [key_way for key_way, keys in zip(key_ways, key_lists, strict=True) if keys is None]
        spelled = dict.fromkeys(key for keys in key_lists for key in keys or ())
        names = [
            name
            for name in listed | required | (spelled if is_open else {})
            if name in spelled or any(self._scalars.fits(name, key_way) for key_way in free_ways)
        ]
        if not required.keys() <= set(names):
            return

        def member(name: str) -> Member:
            if (key := syntax.key(self._lark, name)) is None:
                raise DrafttreeError(
                    f"{self._document.title} has the key {name!r:.80}, which this model's calls cannot hold; rename it."
                )
            return Member(key, self._node(self._named_schemas(way, name), syntax.inner), name)

        optional = [member(name) for name in names if name not in required]
        others = list(self._others(way, free_ways, names, is_open, syntax))
        yield Object([member(name) for name in required], optional, others, least, most)

    def _others(
        self, way: Conjunction, key_ways: list[Conjunction], names: list[str], is_open: bool, syntax: Syntax
    ) -> Iterator[Member]:
        """The keys that are not named: one member for each set of patterns that such a key may match."""
        patterns = list(dict.fromkeys(pattern for table in values_of(way, "patternProperties") for pattern in table))
        if len(patterns) > MOST_KEY_PATTERNS or not all(map(self._scalars.translates, patterns)):
            self._document.cannot_enforce("patternProperties", patterns)
            way, patterns, is_open = (), [], True
        key_ways = [key_way for key_way in key_ways if "string" in types_of(key_way)]
        for flags in product((False, True), repeat=len(patterns)):
            matched = [pattern for pattern, flag in zip(patterns, flags, strict=True) if flag]
            schemas = self._value_schemas(way, None, matched)
            if not key_ways or not (matched or is_open) or any(schema is False for schema in schemas):
                continue
            terms = [either(self._scalars.keys(key_way, syntax) for key_way in key_ways)]
            if syntax.unnamed_key:
                terms.append(syntax.unnamed_key)
            for pattern in patterns:
                terminal = string_terminal(self._lark, syntax.key_quotes, [pattern])
                terms.append(terminal if pattern in matched else f"~{terminal}")
            if names:
                terms += [f"~{literals_terminal(names, syntax.key_quotes)}", f"~{ESCAPED_ASCII}"]
            yield Member(self._lark.terminal(" & ".join(terms)), self._node(schemas, syntax.inner))

    def _may_overlap(self, branches: list[list[Conjunction]]) -> bool:
        """A oneOf is written like an anyOf, which is right if no value fits two branches."""
        lists = [self._constants(way) for branch in branches for way in branch]
        if None not in lists:
            values = [repr(value) for constants in lists for value in constants or ()]
            return len(set(values)) < len(values)
        pairs = (pair for ours, theirs in combinations(branches, 2) for pair in product(ours, theirs))
        return len(branches) > MOST_COMPARED_BRANCHES or any(self._may_fit(a + b, look_inside=True) for a, b in pairs)

    def _may_fit(self, way: Conjunction, look_inside: bool) -> bool:
        """False if types, constants or a required key, such as a union's tag, rule every value out."""
        if self._constants(way) == [] or not types_of(way):
            return False
        names = [name for required in values_of(way, "required") for name in required]
        if not look_inside or types_of(way) != {"object"}:
            return True
        values = (self._document.alternatives(self._named_schemas(way, name)) for name in names)
        return all(any(self._may_fit(inner, look_inside=False) for inner in ways) for ways in values)
