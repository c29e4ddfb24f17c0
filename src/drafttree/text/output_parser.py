"""Splits a chat model's text into reasoning, content and tool calls. The parts never depend on how it arrives."""

from collections.abc import Mapping

from drafttree.events import Event, Reasoning, Text
from drafttree.params import ToolCall
from drafttree.text.forms.base import AnswerForm
from drafttree.text.forms.reader import Malformed, Reading
from drafttree.text.forms.transcript import ArgumentTypes, Transcript
from drafttree.text.messages import call_id


class OutputParser:
    """Drives a form's reader. What turns out not to be a whole call is content after all."""

    def __init__(self, form: AnswerForm, tools: Mapping[str, ArgumentTypes] | None = None, salt: str = "") -> None:
        """`salt` makes the ids of its calls differ from those of other turns."""
        self._origin = len(form.written)
        self._out = Transcript(tools or {}, lambda index: call_id(f"{salt} call {index}"), self._origin)
        self._out.reader.feed(form.written, final=False)
        self._reading = _read(self._out, form)
        self._reasoning: list[str] = []
        self._content: list[str] = []

    def add(self, text: str, final: bool) -> list[Event]:
        self._out.reader.feed(text, final)
        next(self._reading, None)
        events = self._out.take_events()
        self._reasoning += (event.text for event in events if isinstance(event, Reasoning))
        self._content += (event.text for event in events if isinstance(event, Text))
        return events

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def content(self) -> str:
        return "".join(self._content) + self.cut_call

    @property
    def calls(self) -> list[ToolCall]:
        return self._out.calls

    @property
    def cut_call(self) -> str:
        """At the end, the text of a call that has a `CallStart` and no `CallEnd`."""
        return self._out.cut_call

    @property
    def content_span(self) -> tuple[int, int | None] | None:
        """Where the latest run of content starts in the text that was added, and where it ends if it has."""
        start, end = self._out.content_start, self._out.content_end
        if start is None:
            return None
        return max(0, start - self._origin), None if end is None else max(0, end - self._origin)

    @property
    def is_undecided(self) -> bool:
        """Whether text before the next `content_span` may yet be a part of it."""
        return self._out.is_undecided


def _read(out: Transcript, form: AnswerForm) -> Reading[None]:
    try:
        yield from form.calls.read_answer(out, form)
    except Malformed:
        yield from out.give_up()
