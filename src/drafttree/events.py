"""The parts of an answer, in the order in which they are written. `Chunk.events` holds them.

A call is a `CallStart`, any number of `CallArguments`, and a `CallEnd`, with no other event between them. A call that
is cut short has no `CallEnd`, and is the answer's last part. It is not in `Result.tool_calls`, and its text, as the
model wrote it, ends `Result.content`. No `Text` repeats that text.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """A piece of the reasoning, without its markers."""

    text: str


@dataclass(frozen=True)
class Text:
    """A piece of the content."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a tool call. `index` counts the answer's calls from 0."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON text of a call's arguments, whatever form the model writes them in."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """The call is whole, and its pieces add up to a JSON object."""

    index: int


Event = Reasoning | Text | CallStart | CallArguments | CallEnd
