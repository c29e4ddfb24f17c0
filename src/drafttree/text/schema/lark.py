"""A grammar in llguidance's Lark syntax, under construction.

A terminal is a regular language, matched by the lexer as one piece. Terminals may be intersected (`&`) and negated
(`~`). A rule is context-free.
"""

import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # It is slow to import, and a chat without a grammar needs none of it.
    from llguidance import LLParserLimits

NOTHING = r"/[^\s\S]/"
ANY_TEXT = "/(?s:.*)/"
STACK_BYTES = 128 << 20

Result = TypeVar("Result")

_stack_lock = threading.Lock()


class Lark:
    def __init__(self, lines: Iterable[str] = (), special: Mapping[str, int] | None = None) -> None:
        """`special` has the ids of the markers that are special tokens, which no terminal can match."""
        self.lines = list(lines)
        self.special = special or {}
        self._names: dict[tuple[str, str], str] = {}

    def terminal(self, body: str) -> str:
        """Defines a terminal, unless an equal one exists, and returns its name."""
        return self._define("T", body)

    def rule(self, body: str) -> str:
        """Defines a rule, unless an equal one exists, and returns its name."""
        return self._define("r", body)

    def is_terminal(self, name: str) -> bool:
        return name.startswith("T")

    def new_name(self) -> str:
        """A name for a rule whose line the caller adds, so that the rule may refer to itself."""
        name = f"r{len(self._names)}"
        self._names["name", name] = name
        return name

    def _define(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def literal(self, text: str) -> str:
        """Symbols for this text, with its markers as special tokens."""
        parts = filter(None, split_at(self.special, text))
        return " ".join(f"<[{self.special[part]}]>" if part in self.special else quoted(part) for part in parts)

    def closer(self, text: str) -> str:
        """Like `literal`, for a text that follows a terminal with conditions. Its markers may also be spelled out.

        llguidance 1.9 panics if only a special token can follow a terminal that it does not know to have ended.
        """
        symbols = self.literal(text)
        return either([symbols, quoted(text)]) if len(split_at(self.special, text)) > 1 else symbols

    def closed_by(self, body: str, closer: str) -> str:
        """Symbols for a text that matches the terminal `body`, and then for the first `closer`.

        The text may not hold the closer in ordinary tokens, which a reader could not tell from the real one.
        """
        ordinary, *rest = split_at(self.special, closer)
        text = self.terminal(f"(({body}) & {without(closer)}) {quoted(ordinary)}")
        return f"{text} {self.closer(''.join(rest))}"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])


def split_at(markers: Collection[str], text: str) -> list[str]:
    """Ordinary text, which may be empty, and markers in turn."""
    return re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(text: str) -> str:
    """A terminal for whatever does not hold this text."""
    return f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options) or NOTHING})"


def repeat(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"({item}){{{least},{'' if most is None else most}}}"


def builtin_schema(schema: dict[str, Any]) -> str:
    """A scalar that llguidance translates itself. It would read a printable character's `\\u` as a control code's."""
    options = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf\\"'}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def short_reason(error: str) -> str:
    """The first line of llguidance's error, without its place in our grammar."""
    return re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", error.strip().partition("\n")[0])[:200]


def parser_limits() -> "LLParserLimits":
    """Several times the defaults, for hundreds of tools and of keys. The limits on each mask's work stay."""
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=10_000, initial_lexer_fuel=5_000_000, verbose_errors=False)


def compile_error(source: str) -> str:
    """Why llguidance refuses a grammar. Empty if it does not."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=parser_limits())
    return short_reason(messages[0]) if failed else ""


def on_deep_stack(work: Callable[[], Result]) -> Result:
    """llguidance follows a chain of rules by recursion, and a thousand links would overflow an ordinary stack."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                started = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return started.result()
