"""What a form has read of an answer: its parts so far, and the events that are not handed out yet."""

import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby

from drafttree.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from drafttree.params import ToolCall
from drafttree.text.forms.reader import Malformed, Reader, Reading

# The JSON types that each argument of a tool may have. The entry for None stands for any key that has none.
ArgumentTypes = Mapping[str | None, frozenset[str]]
Prose = type[Reasoning] | type[Text]

_NAME = re.compile(r"[\w.-]*")


class Transcript:
    def __init__(self, tools: Mapping[str, ArgumentTypes], new_id: Callable[[int], str], origin: int) -> None:
        """The first `origin` characters belong to the prompt, so they are in neither the reasoning nor the content."""
        self.reader = Reader()
        self.tools = tools
        self.calls: list[ToolCall] = []
        self.cut_call = ""  # The text of a call that began and never ended.
        self.content_start: int | None = None  # Of the latest run of content.
        self.content_end: int | None = None
        self.is_undecided = False  # Whether text that has been passed over may yet turn out to be content.
        self._new_id = new_id
        self._origin = origin
        self._events: list[Event] = []
        self._settled = 0  # The text from here on is content, unless a whole call comes of it.
        self._call: CallStart | None = None
        self._arguments: list[str] = []

    def take_events(self) -> list[Event]:
        """The events since the last time, with neighbouring pieces of one text joined."""
        taken: list[Event] = []
        for _, group in groupby(self._events, type):
            first, *more = events = list(group)
            text = "".join(getattr(event, "text", "") for event in events)
            if isinstance(first, CallArguments):
                taken.append(CallArguments(first.index, text))
            else:
                taken += [type(first)(text)] if isinstance(first, Reasoning | Text) else [first, *more]
        self._events = []
        return taken

    def say(self, kind: Prose, text: str, end: int) -> None:
        """Adds reasoning or content that ends at the position `end`."""
        if text := self._generated(text, end):
            self._events.append(kind(text))

    def _generated(self, text: str, end: int) -> str:
        return text[max(0, self._origin - (end - len(text))) :]

    def prose(self, kind: Prose, marker: str = "") -> Reading[bool]:
        """Reads up to a marker, and says whether that came. The space before it is left out."""
        reader = self.reader
        spaces: list[str] = []
        self._settled = reader.position
        self.is_undecided = False
        if kind is Text:
            self.begin_content()

        def write(piece: str) -> None:
            words = piece.rstrip() if marker else piece
            if words:
                self._settled = reader.position - len(piece) + len(words)
                self.say(kind, "".join(spaces) + words, self._settled)
                spaces.clear()
            spaces.append(piece[len(words) :])

        found = yield from reader.copy_until(marker, write)
        if not found:
            self.say(kind, "".join(spaces), reader.position)
        elif kind is Text:
            self.content_end = reader.position
        return found

    def begin_content(self) -> None:
        self._settled = self.content_start = self.reader.position
        self.content_end = None
        self.is_undecided = False

    def settle(self) -> None:
        """The text so far is accounted for."""
        self._settled = self.reader.position

    def tool_name(self) -> Reading[str]:
        name = yield from self.reader.run(_NAME)
        if name not in self.tools:
            raise Malformed
        return name

    def start_call(self, name: str) -> None:
        index = len(self.calls)
        self._call = CallStart(index, self._new_id(index), name)
        self._arguments = []
        self._events.append(self._call)
        self.is_undecided = False
        if self.content_end is None:
            self.content_end = self.content_start

    def write(self, text: str) -> None:
        """Adds to the JSON text of the arguments."""
        self._arguments.append(text)
        self._events.append(CallArguments(len(self.calls), text))

    def end_call(self) -> None:
        assert self._call
        arguments = "".join(self._arguments)
        if not isinstance(parsed_json(arguments), dict):
            raise Malformed
        self.calls.append(ToolCall(id=self._call.id, name=self._call.name, arguments=arguments))
        self._events.append(CallEnd(self._call.index))
        self._call = None
        self.settle()

    def give_up(self) -> Reading[None]:
        """Takes whatever is not settled as content. If a call has begun, its events have told of that text."""
        reader = self.reader
        reader.rewind(self._settled)
        self.is_undecided = False
        if self._call:
            pieces: list[str] = []
            yield from reader.copy_until("", pieces.append)
            self.cut_call = self._generated("".join(pieces), reader.position)
        else:
            yield from reader.copy_until("", lambda piece: self.say(Text, piece, reader.position))


def _refuse(word: str) -> None:
    raise ValueError(word)


def parsed_json(text: str) -> object:
    """The value, with its integers as text, since they may be of any length. None if the text is not JSON."""
    try:
        return json.loads(text, parse_int=str, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
