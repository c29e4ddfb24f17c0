"""Rules about which tokens may follow, at any node of a tree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from llguidance import LLMatcher

NOTHING = b"\0\0\0\0"  # Tokens beyond a mask's end are ruled out too.
MOST_FORCED_BYTES = 4096  # Every call pays for the whole run, and the step waits.


class Constraint(Protocol):
    @property
    def error(self) -> str:
        """Why it allows nothing, if it has broken down."""

    def append(self, token: int) -> None: ...

    def allows(self, path: Sequence[int], token: int) -> bool: ...

    def forced(self, path: Sequence[int]) -> list[int]:
        """The tokens that must come next."""

    def mask(self, path: Sequence[int]) -> bytes:
        """One bit per token."""


class Grammar:
    """Each path gets a copy of its parent's matcher. A wrong token would spoil one for good, so it is checked first."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self.error = ""
        self._text = matcher
        self._matchers: dict[tuple[int, ...], LLMatcher | None] = {(): matcher}

    def append(self, token: int) -> None:
        self._text.consume_token(token)
        self._matchers = {(): self._text}

    def _sound(self, matcher: "LLMatcher") -> bool:
        if len(matcher.compute_ff_bytes()) > MOST_FORCED_BYTES:
            self.error = f"it forces more than {MOST_FORCED_BYTES} bytes in a row"
        elif matcher.is_error():
            self.error = matcher.get_error()
        else:
            return True
        return False

    def _at(self, path: tuple[int, ...]) -> "LLMatcher | None":
        if path not in self._matchers:
            parent = self._at(path[:-1])
            child = self._matchers[path] = parent.deep_copy() if parent and self.allows(path[:-1], path[-1]) else None
            if child:
                child.consume_token(path[-1])
        return self._matchers[path]

    def allows(self, path: Sequence[int], token: int) -> bool:
        matcher = self._at(tuple(path))
        return bool(matcher and matcher.validate_tokens([token]))

    def forced(self, path: Sequence[int]) -> list[int]:
        matcher = self._at(tuple(path))
        return matcher.compute_ff_tokens() if matcher and self._sound(matcher) else []

    def mask(self, path: Sequence[int]) -> bytes:
        matcher = self._at(tuple(path))
        mask = matcher.compute_bitmask() if matcher else NOTHING
        return mask if matcher and self._sound(matcher) else NOTHING
