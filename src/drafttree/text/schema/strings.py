"""Terminals for strings. Between quotes, a character may be written as itself or as any escape that stands for it."""

import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from drafttree.text.schema.lark import NOTHING, Lark, either, quoted, repeat

if sys.version_info >= (3, 11):
    from re import _parser as regex_parser  # type: ignore[attr-defined]
else:
    import sre_parse as regex_parser

CodePoints = Sequence[tuple[int, int]]  # Inclusive ranges.
Item = tuple[Any, Any]  # A node of a parsed pattern: its operator and its argument.

LAST = 0x10FFFF
SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
CHARACTERS = [(0, 0xD7FF), (0xE000, LAST)]
BASIC_PLANE = [(0, 0xD7FF), (0xE000, 0xFFFF)]
OFTEN_ESCAPED = "\"\\/<>&'\x7f"  # Encoders write no other printable ASCII as an escape.

ESCAPED_ASCII = r"/.*\\u00[2-7].*/"  # With such escapes, a key could be a named one in disguise.

# ECMA-262's classes, which JSON Schema prescribes.
CLASSES: dict[str, CodePoints] = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(9, 13), (0x2000, 0x200A), (0x2028, 0x2029), *((c, c) for c in b" \xa0"), (0x202F, 0x202F)]
    + [(c, c) for c in (0x1680, 0x205F, 0x3000)],
}
# Python's parser lacks \p{...}, so each is replaced by a private-use character that stands for it.
CATEGORIES = "L Lu Ll Lt Lm Lo M Mn Mc Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So Z Zs Zl Zp Cc Cf".split()  # noqa: SIM905
PLACEHOLDERS = {0x10FF00 + number: name for number, name in enumerate(CATEGORIES)}


class Quoting(NamedTuple):
    """One way to write a string."""

    quote: str  # Without one, nothing is escaped.
    is_python: bool = False  # Control characters may stand for themselves, and an apostrophe has an escape.


JSON_QUOTES = (Quoting('"'),)
PYTHON_QUOTES = (Quoting('"', is_python=True), Quoting("'", is_python=True))
NO_QUOTES = (Quoting(""),)

# Python's \xNN, and a backslash that starts no escape. Only a string without conditions may have them.
PYTHON_EXTRAS = r"""/\\(x[0-9a-fA-F]{2}|[^"'\\\/bfnrtux])/"""


class UnsupportedPattern(Exception):
    pass


def _overlap(points: CodePoints, others: CodePoints) -> CodePoints:
    pairs = ((max(a, c), min(b, d)) for a, b in points for c, d in others)
    return [(low, high) for low, high in pairs if low <= high]


def _complement(points: CodePoints) -> CodePoints:
    gaps, start = [], 0
    for low, high in sorted(points):
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    return _overlap([*gaps, (start, LAST)], [(0, LAST)])


@cache
def _category(name: str) -> CodePoints:
    """The planes after the fourth hold no letters, numbers or signs."""
    points, start = [], 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(0x40000)))):
        end = start + len(list(run))
        if category.startswith(name):
            points.append((start, end - 1))
        start = end
    return _complement(_complement(points))


def _hex_range(low: int, high: int, digits: int = 4) -> str:
    """A regex for the hexadecimal numbers from `low` to `high`, in either letter case."""
    if not digits:
        return ""
    unit = 16 ** (digits - 1)

    def rest(first: int) -> tuple[int, int]:
        return max(low - first * unit, 0), min(high - first * unit, unit - 1)

    options = []
    for (rest_low, rest_high), firsts in groupby(range(low // unit, high // unit + 1), rest):
        letters = "".join(f"{first:x}{first:X}" if first > 9 else str(first) for first in firsts)
        options.append(f"[{letters}]{_hex_range(rest_low, rest_high, digits - 1)}")
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"


def _surrogate_pairs(low: int, high: int) -> list[str]:
    """Regexes for the pairs of escapes that stand for these code points beyond the basic plane."""
    (first, first_tail), (last, last_tail) = divmod(low - 0x10000, 0x400), divmod(high - 0x10000, 0x400)
    spans = [(first, first, first_tail, 0x3FF), (first + 1, last - 1, 0, 0x3FF), (last, last, 0, last_tail)]
    if first == last:
        spans = [(first, first, first_tail, last_tail)]
    return [
        rf"{_hex_range(0xD800 + a, 0xD800 + b)}\\u{_hex_range(0xDC00 + c, 0xDC00 + d)}"
        for a, b, c, d in spans
        if a <= b
    ]


@cache
def _unescaped(quoting: Quoting) -> CodePoints:
    """The characters that may stand for themselves."""
    if not quoting.quote:
        return CHARACTERS
    reserved = [(ord(character), ord(character)) for character in (quoting.quote, "\\")]
    return _overlap(CHARACTERS, _complement(reserved if quoting.is_python else [*reserved, (0, 0x1F)]))


def _spellings(points: CodePoints, quoting: Quoting) -> str:
    """A regex for every way to write one of these characters."""
    options = []
    if raw := _overlap(points, _unescaped(quoting)):
        options.append("[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in raw) + "]")
    if quoting.quote:
        options += _escapes(points, quoting)
    return f"({'|'.join(options)})" if options else NOTHING[1:-1]


def _escapes(points: CodePoints, quoting: Quoting) -> list[str]:
    options = []
    letters = SHORT_ESCAPES | {"'": "'"} if quoting.is_python else SHORT_ESCAPES
    if short := [letter for char, letter in letters.items() if any(a <= ord(char) <= b for a, b in points)]:
        options.append(rf"\\[{''.join(short)}]")
    escapes = [_hex_range(*span) for span in _overlap(points, BASIC_PLANE)]
    escapes += [pair for span in _overlap(points, [(0x10000, LAST)]) for pair in _surrogate_pairs(*span)]
    if escapes:
        options.append(rf"\\u({'|'.join(escapes)})")
    return options


@cache
def _literal_character(character: str, quoting: Quoting) -> str:
    if " " <= character <= "\x7f" and character not in OFTEN_ESCAPED:
        return re.escape(character) if character != " " else " "
    return _spellings([(ord(character), ord(character))], quoting)


def literals_terminal(texts: Sequence[str], quotings: Sequence[Quoting] = JSON_QUOTES) -> str:
    """Any of these strings, as keys and enums have them."""

    def written(quoting: Quoting) -> str:
        spelled = ("".join(_literal_character(character, quoting) for character in text) for text in texts)
        return f"{quoting.quote}({'|'.join(spelled)}){quoting.quote}"

    return f"/{'|'.join(map(written, quotings))}/"


@cache
def _any_character(quoting: Quoting) -> str:
    return f"/{_spellings([(0, LAST)], quoting)}/"


def string_terminal(
    lark: Lark, quotings: Sequence[Quoting], patterns: Sequence[str] = (), shortest: int = 0, longest: int | None = None
) -> str:
    """Strings that have such a length, and in which each pattern is found."""
    options = []
    for quoting in quotings:
        character = lark.terminal(_any_character(quoting))
        terms = [_Pattern(lark, pattern, quoting).search() for pattern in patterns]
        if shortest or longest is not None:
            terms.append(repeat(character, shortest, longest))
        if not terms:
            terms.append(f"({character} | {PYTHON_EXTRAS})*" if quoting.is_python else f"{character}*")
        options.append(f"{quoted(quoting.quote)} ({' & '.join(terms)}) {quoted(quoting.quote)}")
    return lark.terminal(" | ".join(options))


def _parse(pattern: str) -> Any:
    """Parses with Python's own parser, after respelling what JavaScript and Rust write differently."""

    def respell(found: re.Match[str]) -> str:
        if found[1] in CATEGORIES:
            return chr(min(PLACEHOLDERS) + CATEGORIES.index(found[1]))
        return {r"\z": r"\Z"}.get(found[0], found[0]) if found[0].startswith("\\") else "(?:"

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # It warns of nested classes, which it would misread.
        try:
            parsed = regex_parser.parse(re.sub(r"\\p\{(\w+)\}|\\.|\(\?<\w+>", respell, pattern))
        except (re.error, Warning, OverflowError, RecursionError) as error:
            raise UnsupportedPattern from error
    if parsed.state.flags != re.UNICODE:
        raise UnsupportedPattern
    return parsed


def _code_points(operator: str, argument: Any) -> CodePoints:
    match operator:
        case "ANY":
            return _complement([(10, 10)])
        case "LITERAL":
            return _category(PLACEHOLDERS[argument]) if argument in PLACEHOLDERS else [(argument, argument)]
        case "NOT_LITERAL":
            return _complement(_code_points("LITERAL", argument))
        case "RANGE":
            return [argument]
        case "CATEGORY":
            points = CLASSES[argument.name.rpartition("_")[2]]
            return _complement(points) if "_NOT_" in argument.name else points
        case "IN":
            members = [(inner.name, value) for inner, value in argument if inner.name != "NEGATE"]
            others = _complement([span for member in members for span in _code_points(*member)])
            return others if len(members) < len(argument) else _complement(others)
    raise UnsupportedPattern


def _has_assertion(items: Iterable[Item]) -> bool:
    for operator, argument in items:
        if operator.name in ("AT", "ASSERT", "ASSERT_NOT"):
            return True
        if operator.name == "BRANCH" and any(map(_has_assertion, argument[1])):
            return True
        if operator.name in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT") and _has_assertion(argument[-1]):
            return True
    return False


class _Pattern:
    """Translates a parsed pattern from right to left, so that anchors and lookaheads become conditions on the rest.

    `(?!a)b` followed by `rest` is `(b rest) & ~(a anything)`.
    """

    def __init__(self, lark: Lark, pattern: str, quoting: Quoting) -> None:
        self._lark, self._parsed = lark, _parse(pattern)
        self._quoting = quoting
        self._character = lark.terminal(_any_character(quoting))
        self._anything = f"{self._character}*"

    def search(self) -> str:
        """The strings in which the pattern is found: at the start, or after it."""
        options = [self._then(self._parsed, self._anything, at_start=True)]
        if (later := self._then(self._parsed, self._anything, at_start=False)) != NOTHING:
            options.append(f"{self._character}+ {later}")
        return either(options)

    def _then(self, items: Sequence[Item], rest: str, at_start: bool | None) -> str:
        """The items, followed by `rest`. `at_start` says whether they begin the string; None if either may be."""
        steps = []
        for item in items:
            steps.append((item, at_start))
            shortest, longest = regex_parser.SubPattern(self._parsed.state, [item]).getwidth()
            if shortest:
                at_start = False
            elif longest and at_start:
                at_start = None
        for item, at_start in reversed(steps):
            if rest != NOTHING:
                rest = self._item_then(item, rest, at_start)
        return rest

    def _item_then(self, item: Item, rest: str, at_start: bool | None) -> str:
        operator, argument = item[0].name, item[1]
        if not _has_assertion([item]):
            return f"{self._plain([item])} {rest}"
        rest = self._lark.terminal(rest)
        if operator == "AT" and argument.name.startswith("AT_BEGINNING") and at_start is not None:
            return rest if at_start else NOTHING
        if operator == "AT" and argument.name.startswith("AT_END"):
            return '""' if rest == self._lark.terminal(self._anything) else f'({rest} & "")'
        if operator.startswith("ASSERT") and argument[0] == 1:
            ahead = self._then(argument[1], self._anything, at_start)
            return f"({rest} & {'~' if operator == 'ASSERT_NOT' else ''}({ahead}))"
        if operator == "SUBPATTERN" and not any(argument[1:3]):
            return self._then(argument[-1], rest, at_start)
        if operator == "BRANCH":
            branches = [self._then(branch, rest, at_start) for branch in argument[1]]
            return NOTHING if set(branches) == {NOTHING} else either(branches)
        raise UnsupportedPattern

    def _plain(self, items: Sequence[Item]) -> str:
        parts = []
        for operator, argument in items:
            if operator.name == "BRANCH":
                parts.append(either(map(self._plain, argument[1])))
            elif operator.name == "SUBPATTERN" and not any(argument[1:3]):
                parts.append(self._plain(argument[-1]))
            elif operator.name in ("MAX_REPEAT", "MIN_REPEAT"):
                least, most, inner = argument
                parts.append(repeat(self._plain(inner), least, None if most == regex_parser.MAXREPEAT else most))
            else:
                points = _code_points(operator.name, argument)
                parts.append(self._lark.terminal(f"/{_spellings(points, self._quoting)}/"))
        return " ".join(parts) or '""'
