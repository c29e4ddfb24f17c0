"""Finds stop strings in an answer that grows."""

import re
from collections.abc import Collection, Sequence

from drafttree.structure import TOOL_NAME
from drafttree.text.calls import ToolCallFormat, bare_head
from drafttree.text.output_parser import END_THINK, THINK, Thinking

_SPACE = re.compile(r"\s*")
_BARE_CALL = re.compile(rf"\s*{bare_head(TOOL_NAME)}")


class Stops:
    """Stop strings apply to the content: after the reasoning, and before any tool call.

    One that names a marker, such as `</think>` or a special token, applies everywhere.
    """

    def __init__(
        self,
        strings: Sequence[str] = (),
        markers: Collection[str] = (),
        thinking: Thinking = "no",
        call_format: ToolCallFormat | None = None,
    ) -> None:
        self._strings, self._thinking, self._call_format = strings, thinking, call_format
        self._everywhere = {string for string in strings if any(marker in string for marker in markers)}
        self._content_start = 0 if thinking == "no" else None  # None until the content has begun.
        self._content_end: int | None = None
        self._thought_end: int | None = None
        self._searched = 0  # Characters of the text.

    def _follow(self, text: str, final: bool) -> None:
        """Finds where the content starts and ends, as `OutputParser` will."""
        if self._thinking == "may":
            start = text.lstrip()
            if start.startswith(THINK):
                self._thinking = "has begun"
            elif final or not THINK.startswith(start):
                self._thinking, self._content_start, self._searched = "no", 0, 0
        if self._thinking == "has begun" and (at := text.find(END_THINK, self._reach(END_THINK))) >= 0:
            self._thinking, self._thought_end = "no", at + len(END_THINK)
        if self._content_start is None and self._thought_end is not None:
            space = _SPACE.match(text, self._thought_end)
            self._content_start = space.end() if space and space.end() < len(text) else None
        if self._call_format and self._content_start is not None and self._content_end is None:
            if not self._call_format.opener:
                self._content_end = self._content_start if _BARE_CALL.match(text, self._content_start) else None
            elif (
                at := text.find(
                    self._call_format.opener, max(self._content_start, self._reach(self._call_format.opener))
                )
            ) >= 0:
                self._content_end = at

    def _reach(self, string: str) -> int:
        """Where an occurrence that ends in the new text may start."""
        return max(0, self._searched - len(string) + 1)

    def find(self, text: str, final: bool = False) -> tuple[int, str] | None:
        """The first stop string that the text has completed since the last call, after the place where it starts."""
        if not self._strings:
            return None
        self._follow(text, final)
        starts = []
        for string in self._strings:
            if string in self._everywhere:
                starts.append((text.find(string, self._reach(string)), string))
            elif self._content_start is not None:
                start = max(self._content_start, self._reach(string))
                starts.append((text.find(string, start, self._content_end), string))
        self._searched = len(text)
        return min((found for found in starts if found[0] >= 0), default=None)

    def safe_end(self, text: str, start: int) -> int:
        """Where the text may begin to be a stop string. It cannot be before `start`."""
        if self._strings and self._thinking == "may":
            return start
        places = range(start, len(text))
        return next((at for at in places if any(stop.startswith(text[at:]) for stop in self._strings)), len(text))
