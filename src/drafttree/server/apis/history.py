"""Builds chat messages from the flat items and blocks of the Responses and Messages APIs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from drafttree.server.bodies import without_nulls
from drafttree.server.failure import Failure
from drafttree.server.writer import Json

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def _part_text(part: Any) -> str | None:
    match part:
        case {"type": str() as kind, "text": str() as text} if kind in TEXT_PARTS:
            return text
        case {"type": "refusal", "refusal": str() as text}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str() as text}}:
            return "\n".join(
                piece for piece in (part.get("title"), part.get("context"), text) if isinstance(piece, str)
            )
    return None


def text_of(content: Any, where: str, param: str) -> str:
    """A string as it is, or text parts joined by newlines, as in Chat Completions."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if (text := _part_text(part)) is None:
            raise Failure(400, f"{where} has {part!r:.80}, and only text can be read; give text parts.", param)
        texts.append(text)
    return "\n".join(texts)


def result_text(content: Any, where: str, param: str, warn: Callable[[str], None]) -> str:
    """A tool's result. An image or a file becomes a note, since a refusal would meet every later turn too."""

    def readable(part: Any) -> Any:
        if _part_text(part) is not None or not isinstance(part, dict) or part.get("type") in TEXT_PARTS:
            return part
        warn("A part of a tool's result is not text, and is left out.")
        return {
            "type": "text",
            "text": f"[A part of type {part.get('type')!s:.40} is left out: only text can be read.]",
        }

    return text_of(list(map(readable, content)) if isinstance(content, list) else content, where, param)


def function_tool(name: Any, description: Any, parameters: Any, strict: Any = None) -> Json:
    """A tool in the form of Chat Completions. `SamplingParams` checks the values."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": without_nulls(function)}


def hosted_tool_warning(kind: Any) -> str:
    return f"The tool of type {kind!r:.60} is left out, as this server knows only tools that the client defines."


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Json:
        optional = {
            "reasoning_content": "\n\n".join(self.reasoning),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        return {"role": self.role, "content": "\n\n".join(self.texts)} | {k: v for k, v in optional.items() if v}


class History:
    """Neighbouring parts of one role become one message, as many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def _ends_with(self, role: str) -> bool:
        return bool(self._turns) and self._turns[-1].role == role

    def _turn(self, role: str) -> _Turn:
        if not self._ends_with(role):
            self._turns.append(_Turn(role))
        return self._turns[-1]

    def add_text(self, role: str, text: str) -> None:
        """Instructions after the first turn count as the user's.

        Many templates refuse or drop them. Moving them to the start would lose the cached prefix.
        """
        if role in ("system", "developer"):
            if not text:
                return
            role = "system" if not self._turns or self._ends_with("system") else "user"
        turn = self._turn(role)
        if text:
            turn.texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]
