"""A cursor in a text that is still arriving, for parsers that are written as generators.

A method that needs more text yields, so a parser says `yield from reader.expect("(")` and keeps its place on its own
stack. No character is looked at more than a few times, and no result depends on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

Value = TypeVar("Value")
Reading: TypeAlias = Generator[None, None, Value]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text has left the form, or has ended inside it."""


class Reader:
    def __init__(self) -> None:
        self._pieces: list[str] = []  # All of the text, for `rewind`.
        self._text = ""  # The text from `_offset` on.
        self._offset = 0
        self._at = 0
        self._is_final = False

    @property
    def position(self) -> int:
        return self._offset + self._at

    def feed(self, text: str, final: bool) -> None:
        self._pieces.append(text)
        self._text = self._text[self._at :] + text
        self._offset += self._at
        self._at = 0
        self._is_final = final

    def rewind(self, position: int) -> None:
        """Goes back. This copies the whole text, so a parser may do it only a few times."""
        self._text = "".join(self._pieces)
        self._offset = 0
        self._at = position

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._is_final:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Reading[str]:
        """Which of these comes next, if any. None may be the start of another."""
        while True:
            ahead = self._text[self._at : self._at + max(map(len, literals), default=0)]
            for literal in literals:
                if ahead.startswith(literal):
                    return literal
            if self._is_final or not any(literal.startswith(ahead) for literal in literals):
                return ""
            yield

    def take(self, *literals: str) -> Reading[str]:
        """Like `sees`, and moves past it."""
        found = yield from self.sees(*literals)
        self._at += len(found)
        return found

    def expect(self, literal: str) -> Reading[None]:
        if (yield from self.take(literal)) != literal:
            raise Malformed

    def character(self) -> Reading[str]:
        if not (found := (yield from self.peek())):
            raise Malformed
        self._at += 1
        return found

    def copy(self, run: re.Pattern[str], write: Write) -> Reading[None]:
        """Passes on a run of characters as it arrives. The pattern is a class with a star, such as `[a-z]*`."""
        while True:
            if found := run.match(self._text, self._at):
                self._pass_on(found.end(), write)
            if self._at < len(self._text) or self._is_final:
                return
            yield

    def run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def copy_until(self, marker: str, write: Write) -> Reading[bool]:
        """Passes on the text before a marker, and says whether that came. Without a marker, it is all of the text."""
        while True:
            if marker and (found := self._text.find(marker, self._at)) >= 0:
                self._pass_on(found, write)
                return True
            end = len(self._text)
            if self._is_final:
                self._pass_on(end, write)
                return False
            starts = range(max(self._at, end - len(marker) + 1), end)
            self._pass_on(next((at for at in starts if marker.startswith(self._text[at:])), end), write)
            yield

    def text_closed_by(self, closer: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_until(closer, pieces.append)
        yield from self.expect(closer)
        return "".join(pieces)

    def _pass_on(self, end: int, write: Write) -> None:
        start, self._at = self._at, end
        if end > start:
            write(self._text[start:end])
