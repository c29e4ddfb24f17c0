"""A grammar in llguidance's Lark syntax, under construction.

A terminal is a regular language, matched by the lexer as one piece. Terminals may be intersected (`&`) and negated
(`~`). A rule is context-free.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits

# Several times the defaults, for hundreds of tools and of keys. The limits on each mask's work stay as they are.
LIMITS = LLParserLimits(max_items_in_row=10_000, initial_lexer_fuel=5_000_000, verbose_errors=False)
NOTHING = r"/[^\s\S]/"
STACK_BYTES = 128 << 20

Result = TypeVar("Result")

_stack_lock = threading.Lock()


class Lark:
    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.lines = list(lines)
        self._names: dict[tuple[str, str], str] = {}

    def terminal(self, body: str) -> str:
        """Defines a terminal, unless an equal one exists, and returns its name."""
        return self._define("T", body)

    def rule(self, body: str) -> str:
        """Defines a rule, unless an equal one exists, and returns its name."""
        return self._define("r", body)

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

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])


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


def compile_error(source: str) -> str:
    """Why llguidance refuses a grammar. Empty if it does not."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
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
