"""What the Responses and Messages APIs share: an answer is a list of parts, each opened, extended and closed."""

from dataclasses import dataclass, field

from drafttree.events import CallArguments, CallEnd, CallStart, Reasoning, Text
from drafttree.params import Result
from drafttree.server.service import Accepted, Delta, Spec
from drafttree.server.writer import Json, Writer, named_event


@dataclass
class Part:
    """A run of reasoning, a run of text, or one call with its arguments."""

    index: int
    start: Reasoning | Text | CallStart  # Its first event.
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False  # It was closed, and not by the limit of tokens.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartsWriter(Writer):
    """Writes one choice. Subclasses return the payloads of their API's events."""

    def __init__(self, spec: Spec, streams: bool, model: str, accepted: Accepted) -> None:
        super().__init__(spec, streams, model, accepted)
        self.parts: list[Part] = []
        self._open: Part | None = None

    def opened(self, part: Part) -> list[Json]:
        raise NotImplementedError

    def extended(self, part: Part, text: str) -> list[Json]:
        raise NotImplementedError

    def closed(self, part: Part) -> list[Json]:
        raise NotImplementedError

    def events(self, *payloads: Json) -> bytes:
        return b"".join(map(named_event, payloads)) if self.streams else b""

    @property
    def result(self) -> Result:
        return self.results[0]

    @property
    def is_cut_short(self) -> bool:
        return self.result.finish_reason == "length" or bool(self.open_calls)

    def write(self, delta: Delta) -> bytes:
        payloads: list[Json] = []
        for event in delta.events:
            if isinstance(event, CallEnd):
                payloads += self._close(is_whole=True)
                continue
            continues = self._open and (isinstance(event, CallArguments) or type(event) is type(self._open.start))
            if not continues and not isinstance(event, CallArguments):
                payloads += self._close(is_whole=True)
                self._open = Part(len(self.parts), event)
                self.parts.append(self._open)
                payloads += self.opened(self._open)
            if not isinstance(event, CallStart):
                self.parts[-1].pieces.append(event.text)
                payloads += self.extended(self.parts[-1], event.text)
        if delta.result:
            payloads += self._close(is_whole=not self.is_cut_short)
        return self.events(*payloads)

    def _close(self, is_whole: bool) -> list[Json]:
        part, self._open = self._open, None
        if part is None:
            return []
        part.is_whole = is_whole
        return self.closed(part)
