"""Reads a schema's keywords, and flattens `$ref`, `allOf`, `anyOf` and `oneOf`."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urljoin

from drafttree.errors import DrafttreeError
from drafttree.structure import Schema

# Schemas that a value must all fit, in which only the keywords about the value itself still count.
Conjunction = tuple[Schema, ...]

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
MAX_PATTERN_CHARACTERS = 4096
MAX_CONSTANT_CHARACTERS = 16384
MAX_ALTERNATIVES = 10_000  # For one value, once its unions are multiplied out.
ENDLESS = 2**24  # More characters, items or keys than an answer can hold.


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _is_schema_table(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1.8e308


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_constant(value: Any) -> bool:
    return not isinstance(value, str) or len(value) <= MAX_CONSTANT_CHARACTERS


def _is_types(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _is_names(names) and TYPES.issuperset(names)


# Every keyword that can rule a value out, with the test for those of its values that we can enforce.
# Any other keyword is an annotation.
ENFORCEABLE: dict[str, Callable[[Any], bool]] = {
    "type": _is_types,
    "const": _is_constant,
    "enum": lambda value: isinstance(value, list) and all(map(_is_constant, value)),
    "required": _is_names,
    "items": lambda value: _is_schema(value) or _is_schemas(value),
    "pattern": lambda value: isinstance(value, str) and len(value) <= MAX_PATTERN_CHARACTERS,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: value is False,
    **dict.fromkeys(("$ref", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _is_schemas),
    **dict.fromkeys(("properties", "patternProperties"), _is_schema_table),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _is_schema),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), lambda value: _is_number(value) or type(value) is bool),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), lambda value: _is_count(value) and value < ENDLESS),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), _is_count),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), lambda value: value is True),
    "not": lambda value: value in ({}, True, False),
    **dict.fromkeys(
        ("if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
        lambda value: False,
    ),
}
# Keys may be defined under these, so an object that has one cannot be closed on its `properties`.
CONDITIONALS = ("if", "dependencies", "dependentSchemas")


def values_of(way: Conjunction, keyword: str) -> list[Any]:
    return [part[keyword] for part in way if keyword in part]


def types_of(way: Conjunction) -> frozenset[str]:
    """The types that every part allows. Where "number" is among them, so is "integer"."""
    types = TYPES
    for value in values_of(way, "type"):
        names = {value} if isinstance(value, str) else set(value)
        types &= names | ({"integer"} if "number" in names else set())
    return types


def count_limits(way: Conjunction, of: str) -> tuple[int, int | None]:
    """The least and the most "Length", "Items" or "Properties"."""
    most = int(min(values_of(way, f"max{of}"), default=ENDLESS))
    return int(max(values_of(way, f"min{of}"), default=0)), most if most < ENDLESS else None


def constants_of(way: Conjunction) -> list[Any] | None:
    """The values that every `const` and `enum` allows. None if there is no such keyword."""

    def identity(value: Any) -> Any:
        return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)  # 1 is 1.0, but not true.

    lists = [[value] for value in values_of(way, "const")] + values_of(way, "enum")
    if not lists:
        return None
    values = lists[0]
    for other in lists[1:]:
        allowed = set(map(identity, other))
        values = [value for value in values if identity(value) in allowed]
    return list(values)


def _objects(value: Any) -> Iterator[Schema]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects(inner)


class Document:
    """One whole schema: that of an answer, or of a tool's parameters."""

    def __init__(self, root: Schema, title: str, strict: bool | None) -> None:
        """`title` names it in messages. `strict` decides what `cannot_enforce` does."""
        self.root = root
        self.title = title
        self.strict = strict
        self.left_out: dict[str, None] = {}
        self.one_ofs: list[list[list[Conjunction]]] = []  # Each oneOf met, as the alternatives of each branch.
        self._flattened: dict[int, list[Conjunction]] = {}
        self._kept: list[Schema] = []  # An id is unique only while its object lives.

    def cannot_enforce(self, keyword: str, value: Any, minor: bool = False) -> None:
        """Refuses the schema, or notes that the keyword is left out. Only `strict: true` refuses a minor one."""
        if self.strict or (self.strict is None and not minor):
            raise DrafttreeError(
                f"{self.title} has {keyword}: {json.dumps(value):.80}, which cannot be enforced; "
                'remove it, or set "strict" to false to have it left out.'
            )
        self.left_out[keyword] = None

    def alternatives(self, schemas: Sequence[Schema | bool]) -> list[Conjunction]:
        """The ways to fit all of these schemas."""
        ways: list[Conjunction] = [()]
        for schema in schemas:
            ways = self._combine(ways, self._flatten(schema))
        return ways

    def _flatten(self, schema: Schema | bool) -> list[Conjunction]:
        if not isinstance(schema, dict):
            return [()] if schema else []
        if id(schema) not in self._flattened:
            self._kept.append(schema)
            self._flattened[id(schema)] = []  # A schema that is its own alternative adds nothing to the others.
            self._flattened[id(schema)] = self._flatten_anew(schema)
        return self._flattened[id(schema)]

    def _flatten_anew(self, schema: Schema) -> list[Conjunction]:
        keywords = self._enforceable(schema)
        if keywords.pop("not", False) is not False:
            return []
        parts = list(keywords.pop("allOf", ()))
        if "$ref" in keywords:
            parts.append(self._resolve(keywords.pop("$ref")))
        unions = {keyword: keywords.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in keywords}
        discriminator = schema.get("discriminator")
        if unions and isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str):
            keywords["required"] = [
                *keywords.get("required", ()),
                tag,
            ]  # pydantic needs the tag, even if it has a default.

        ways = self._combine([(keywords,) if keywords else ()], self.alternatives(parts))
        for keyword, union in unions.items():
            branches = [self._combine(ways, self._flatten(branch)) for branch in union]
            if keyword == "oneOf":
                self.one_ofs.append(branches)
            ways = [way for branch in branches for way in branch]
        if schema.get("nullable") is True:  # OpenAPI's spelling.
            ways.append(({"type": "null"},))
        return ways

    def _enforceable(self, schema: Schema) -> Schema:
        """The keywords that we enforce, with those of older drafts respelled as in 2020-12."""
        keywords = {}
        for keyword, value in schema.items():
            if keyword in ENFORCEABLE and ENFORCEABLE[keyword](value):
                keywords[keyword] = value
            elif keyword in ENFORCEABLE:
                self.cannot_enforce(keyword, value)
        if keywords.pop("unevaluatedProperties", False) or any(keyword in schema for keyword in CONDITIONALS):
            keywords.setdefault("additionalProperties", True)
        if isinstance(keywords.get("items"), list):
            keywords["prefixItems"] = keywords["items"]
            keywords["items"] = keywords.get("additionalItems", True)
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and inclusive in keywords:
                keywords[exclusive] = keywords.pop(inclusive)
        return keywords

    def _resolve(self, reference: str) -> Schema | bool:
        address, _, fragment = reference.partition("#")
        target: Any = self.root
        try:
            if address:
                base = str(self.root.get("$id", ""))
                named = (part for part in _objects(self.root) if isinstance(part.get("$id"), str))
                target = next(part for part in named if urljoin(base, part["$id"]) == urljoin(base, address))
            if fragment and not fragment.startswith("/"):
                anchors = (fragment, f"#{fragment}")
                return next(part for part in _objects(target) if part.get("$anchor", part.get("$id")) in anchors)
            for step in unquote(fragment).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (StopIteration, LookupError, TypeError, ValueError):
            target = None
        if isinstance(target, dict | bool):
            return target
        self.cannot_enforce("$ref", reference)
        return True

    def _combine(self, ways: list[Conjunction], others: list[Conjunction]) -> list[Conjunction]:
        if len(ways) * len(others) > MAX_ALTERNATIVES:
            raise DrafttreeError(
                f"{self.title} cannot be enforced, as its unions give over {MAX_ALTERNATIVES} alternatives for one "
                "value; simplify them."
            )
        return [tuple({id(part): part for part in way + other}.values()) for way in ways for other in others]
