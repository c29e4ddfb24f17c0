"""Splits a chat model's text into reasoning, content and tool calls. The parts never depend on how it arrives."""

from collections.abc import Container
from typing import Literal

from drafttree.params import ToolCall
from drafttree.text.calls import ToolCallFormat, may_be_bare_call
from drafttree.text.messages import call_id

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["no", "may", "has begun"]


def _before(text: str, marker: str, final: bool) -> tuple[str, str]:
    """Cuts at the marker, or at what may become it, and leaves the space before it on the marker's side."""
    at = text.find(marker)
    if at < 0 and final:
        return text, ""
    if at < 0:
        at = next(i for i in range(max(0, len(text) - len(marker)), len(text) + 1) if marker.startswith(text[i:]))
    at = len(text[:at].rstrip())
    return text[:at], text[at:]


class OutputParser:
    """Text that may be a call is held until the end. What turns out not to be a whole call is content after all."""

    def __init__(
        self,
        thinking: Thinking = "no",
        call_format: ToolCallFormat | None = None,
        names: Container[str] = (),
        salt: str = "",
    ) -> None:
        """`salt` makes the ids of its calls differ from those of other turns."""
        self.reasoning = self.content = ""
        self.calls: list[ToolCall] = []
        self._thinking, self._call_format, self._names, self._salt = thinking, call_format, names, salt
        self._thought = False
        self._held = ""

    def add(self, text: str, final: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new content."""
        self._held += text
        reasoning = self._take_reasoning(final)
        content = self._take_content(final) if self._thinking == "no" else ""
        self.reasoning += reasoning
        self.content += content
        return reasoning, content

    def _take_reasoning(self, final: bool) -> str:
        if self._thinking == "may":
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._thinking, self._held = "has begun", start[len(THINK) :]
            elif final or not THINK.startswith(start):
                self._thinking = "no"
        if self._thinking != "has begun":
            return ""
        reasoning, self._held = _before(self._held if self.reasoning else self._held.lstrip(), END_THINK, final)
        if END_THINK in self._held:
            self._thinking, self._thought, self._held = "no", True, self._held.partition(END_THINK)[2]
        return reasoning

    def _take_content(self, final: bool) -> str:
        text, call_format = self._held.lstrip() if self._thought and not self.content else self._held, self._call_format
        content, self._held = text, ""
        if call_format and call_format.opener:
            content, self._held = _before(text, call_format.opener, final)
        elif call_format and not self.content and may_be_bare_call(text):
            content, self._held = "", text
        if call_format and final:
            calls, rest = call_format.read(self._held.lstrip(), self._names)
            self.calls = [
                ToolCall(id=call_id(f"{self._salt} call {index}"), name=name, arguments=arguments)
                for index, (name, arguments) in enumerate(calls)
            ]
            content += rest if calls else self._held
        return content
