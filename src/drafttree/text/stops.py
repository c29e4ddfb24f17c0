"""Finds stop strings in an answer that grows."""

from collections.abc import Collection, Sequence

from drafttree.text.output_parser import OutputParser


class Stops:
    """Stop strings apply to the content: after the reasoning, and before any tool call.

    One that names a marker, such as `</think>` or a special token, applies everywhere.
    """

    def __init__(self, strings: Sequence[str], markers: Collection[str], parser: OutputParser | None) -> None:
        """The parser is its own, as it reads text that may never be released. Without one, all text is content."""
        self._strings = strings
        self._everywhere = {string for string in strings if any(marker in string for marker in markers)}
        self._parser = parser
        self._searched = 0  # Characters of the text.
        self._content_start: int | None = None  # At the last search.

    def _reach(self, string: str) -> int:
        """Where an occurrence that ends in the new text may start."""
        return max(0, self._searched - len(string) + 1)

    def find(self, text: str, final: bool = False) -> tuple[int, str] | None:
        """The first stop string that the text has completed since the last call, after the place where it starts."""
        if not self._strings:
            return None
        span: tuple[int, int | None] | None = (0, None)
        if self._parser:
            self._parser.add(text[self._searched :], final)
            span = self._parser.content_span
        found = []
        for string in self._strings:
            if string in self._everywhere:
                found.append((text.find(string, self._reach(string)), string))
            elif span:
                start, end = span
                if start == self._content_start:
                    start = max(start, self._reach(string))
                found.append((text.find(string, start, end), string))
        self._searched = len(text)
        self._content_start = span[0] if span else None
        return min((match for match in found if match[0] >= 0), default=None)

    def safe_end(self, text: str, start: int) -> int:
        """Where the text may begin to be a stop string. It cannot be before `start`."""
        if self._strings and self._parser and self._parser.is_undecided:
            return start
        places = range(start, len(text))
        return next((at for at in places if any(stop.startswith(text[at:]) for stop in self._strings)), len(text))
