"""The strings, numbers and constants that a conjunction of schemas allows, as symbols of a grammar."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from drafttree.text.schema.formats import FORMATS
from drafttree.text.schema.keywords import Conjunction, Document, count_limits, types_of, values_of
from drafttree.text.schema.lark import Lark, builtin_schema, compile_error, either
from drafttree.text.schema.nodes import Scalar
from drafttree.text.schema.numbers import Bound, number_terminal
from drafttree.text.schema.strings import JSON_QUOTES, UnsupportedPattern, literals_terminal, string_terminal
from drafttree.text.schema.syntax import Syntax

TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return TYPE_NAMES.get(type(value)) or ("integer" if value == int(value) else "number")


def _bounds(way: Conjunction) -> tuple[Bound | None, Bound | None]:
    def tightest(inclusive: str, exclusive: str, sign: int) -> Bound | None:
        found = [
            Bound(Decimal(repr(n)), key == exclusive) for key in (inclusive, exclusive) for n in values_of(way, key)
        ]
        return max(found, key=lambda bound: (sign * Fraction(bound.value), bound.exclusive), default=None)

    return tightest("minimum", "exclusiveMinimum", 1), tightest("maximum", "exclusiveMaximum", -1)


def _is_ordered(low: Bound | None, high: Bound | None) -> bool:
    if not low or not high:
        return True
    return low.value < high.value or (low.value == high.value and not low.exclusive and not high.exclusive)


def _first_integer(low: Bound) -> Bound:
    return Bound(Decimal(math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value)), exclusive=False)


class Scalars:
    def __init__(self, lark: Lark, document: Document) -> None:
        self._lark, self._document = lark, document

    def matches(self, pattern: str, text: str) -> bool:
        try:
            return bool(re.search(pattern, text, re.ASCII))
        except re.error:
            self._document.cannot_enforce("pattern", pattern)
            return True

    def fits(self, value: Any, way: Conjunction) -> bool:
        """Whether a constant passes the keywords about types, strings and numbers."""
        kind = type_of(value)
        if kind not in types_of(way):
            return False
        if kind == "string":
            shortest, longest = count_limits(way, "Length")
            in_range = shortest <= len(value) and (longest is None or len(value) <= longest)
            return in_range and all(self.matches(pattern, value) for pattern in values_of(way, "pattern"))
        if kind in ("integer", "number"):
            (low, high), point = _bounds(way), Bound(Decimal(repr(value)), exclusive=False)
            divides = all(Fraction(repr(value)) % Fraction(repr(step)) == 0 for step in values_of(way, "multipleOf"))
            return divides and _is_ordered(low, point) and _is_ordered(point, high)
        return True

    def constants(self, values: Sequence[Any], syntax: Syntax) -> Iterator[Scalar]:
        by_type: dict[str, list[Any]] = {}
        for value in values:
            by_type.setdefault("number" if isinstance(value, float) else type_of(value), []).append(value)
        for kind, group in by_type.items():
            if kind == "string":
                body = literals_terminal(group, syntax.quotes)
            else:
                body = either(_constant(value, syntax) for value in group)
            yield Scalar(kind, self._lark.terminal(body))

    def symbols(self, way: Conjunction, syntax: Syntax) -> Iterator[Scalar]:
        """For a conjunction that lists no constants."""
        types = types_of(way)
        yield from self.constants([value for value in (None, True, False) if type_of(value) in types], syntax)
        if "integer" in types:
            kind = "number" if "number" in types else "integer"
            yield from (Scalar(kind, symbol) for symbol in self._numbers(way, integer=kind == "integer"))
        if "string" in types:
            yield from (Scalar("string", symbol) for symbol in self._strings(way, syntax))

    def _builtin(self, kind: str, keywords: Sequence[tuple[str, Any]]) -> str | None:
        """llguidance's own translation, if it has one."""
        body = builtin_schema({"type": kind, "allOf": [{keyword: value} for keyword, value in keywords]})
        return None if compile_error(f"start: {body}") else self._lark.rule(body)

    def _numbers(self, way: Conjunction, integer: bool) -> Iterator[str]:
        low, high = _bounds(way)
        if integer:
            low, high = low and _first_integer(low), high and _first_integer(high.negated()).negated()
        if not _is_ordered(low, high):
            return
        if steps := [step for step in values_of(way, "multipleOf") if not (integer and step == 1)]:
            names = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            keywords = [(name, value) for name in names for value in values_of(way, name)]
            if symbol := self._builtin("integer" if integer else "number", keywords):
                yield symbol
                return
            self._document.cannot_enforce("multipleOf", steps[0])
        yield self._lark.terminal(number_terminal(low, high, integer))

    def _strings(self, way: Conjunction, syntax: Syntax) -> Iterator[str]:
        shortest, longest = count_limits(way, "Length")
        if longest is not None and shortest > longest:
            return
        patterns = values_of(way, "pattern")
        unknown = [pattern for pattern in patterns if not self.translates(pattern)]
        # zod writes a format's pattern beside its name, and that pattern is the one that it checks.
        spelled_out = any(pattern.startswith("^") and pattern.endswith("$") for pattern in patterns)
        formats = [] if spelled_out else values_of(way, "format")
        for name in formats:
            if name not in FORMATS:
                self._document.cannot_enforce("format", name, minor=True)
        hard = [("pattern", pattern) for pattern in unknown] + [("format", name) for name in formats if name in FORMATS]
        if syntax.quotes != JSON_QUOTES:  # llguidance's own strings are JSON's.
            patterns += [f"^({FORMATS[name]})$" for name in formats if name in FORMATS]
            for pattern in unknown:
                self._document.cannot_enforce("pattern", pattern)
        elif hard:
            easy = [(name, value) for name in ("minLength", "maxLength", "pattern") for value in values_of(way, name)]
            if symbol := self._builtin("string", list(dict.fromkeys(hard + easy))):
                yield symbol
                return
            self._document.cannot_enforce(*hard[0])
        yield string_terminal(self._lark, syntax.quotes, [p for p in patterns if p not in unknown], shortest, longest)

    def translates(self, pattern: str) -> bool:
        try:
            string_terminal(Lark(), JSON_QUOTES, [pattern])
        except UnsupportedPattern:
            return False
        return True

    def keys(self, way: Conjunction, syntax: Syntax) -> str:
        """A terminal for the keys that fit `propertyNames`."""
        patterns = []
        for pattern in values_of(way, "pattern"):
            if self.translates(pattern):
                patterns.append(pattern)
            else:
                self._document.cannot_enforce("propertyNames", pattern)
        if not patterns:
            for name in values_of(way, "format"):
                self._document.cannot_enforce("propertyNames", name, minor=True)
        return string_terminal(self._lark, syntax.key_quotes, patterns, *count_limits(way, "Length"))


def _constant(value: float | bool | None, syntax: Syntax) -> str:
    """A float may have trailing zeros, and may be written without its exponent."""
    if syntax.has_python_words and (value is None or isinstance(value, bool)):
        return f"/{json.dumps(value)}|{value}/"
    if not isinstance(value, float):
        return json.dumps(json.dumps(value))
    whole, _, fraction = f"{Decimal(repr(value)):f}".partition(".")
    fraction = fraction.rstrip("0")
    plain = rf"/{whole}\.{fraction}0*/" if fraction else rf"/{whole}(\.0+)?/"
    return either([plain, json.dumps(repr(value))])
