"""Turns messages as OpenAI's clients write them into what chat templates expect."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.text.forms.values import as_json

Message = dict[str, Any]

ROLES = {"developer": "system", "function": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA = ("images", "audio")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def call_id(seed: str) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return seed if len(seed) == 9 and seed.isalnum() else hashlib.sha256(ascii(seed).encode()).hexdigest()[:9]


def _part_text(index: int, part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    text = part.get("refusal" if kind == "refusal" else "text") if kind in TEXT_PARTS else part
    if not isinstance(text, str):
        raise DrafttreeError(f'Message {index} has the part {part!r:.80}; give {{"type": "text", "text": ...}}.')
    return text


def _content(index: int, message: Mapping[str, Any]) -> str:
    content, role = message.get("content"), message["role"]
    if isinstance(content, str):
        return content
    if content is None and ("content" in message or role in ("assistant", "tool")):
        return str(message.get("refusal") or "")
    are_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if role in ("tool", "function") and content is not None and not are_parts:
        return as_json(content)  # A result that was not turned into text.
    if not isinstance(content, list):
        raise DrafttreeError(f"Message {index} is {message!r:.80}; give it a 'role' and a 'content' string.")
    return "\n".join(_part_text(index, part) for part in content)


def _reasoning(index: int, message: Mapping[str, Any]) -> str:
    if not isinstance(given := message.get("reasoning_content", ""), str):
        raise DrafttreeError(f"Message {index} has the reasoning_content {given!r:.80}; give a string.")
    return next((text for field in REASONING_FIELDS if isinstance(text := message.get(field), str) and text), "")


def _arguments(given: Any) -> Any:
    """An object. Text that is not one, such as that of a call that was cut short, stays as it is."""
    if not isinstance(given, str):
        return given
    try:
        arguments = json.loads(given)
        as_json(arguments).encode()  # An escape may stand for half a character.
    except (ValueError, RecursionError):
        return given
    return arguments if isinstance(arguments, dict) else given


def _call(index: int, call: Any) -> Message:
    try:
        function = call.get("function", call)
        function = {"name": function["name"], "arguments": _arguments(function.get("arguments") or {})}
    except (AttributeError, KeyError, TypeError) as error:
        raise DrafttreeError(
            f"Message {index} has the tool call {call!r:.120}; give it a function with a name and arguments in JSON."
        ) from error
    return {"id": call_id(str(call.get("id"))), "type": "function", "function": function}


def normalized(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Content and `reasoning_content` are strings, arguments are objects if they can be, and no field is None."""
    result = []
    for index, given in enumerate(messages):
        message = {key: value for key, value in given.items() if value is not None}
        calls = message.pop("tool_calls", None) or []
        if not (isinstance(message.get("role"), str) and isinstance(calls, list)):
            raise DrafttreeError(f"Message {index} is {given!r:.80}; give it a 'role' and a 'content' string.")
        for medium in MEDIA:
            if message.get(medium):
                raise DrafttreeError(f"Message {index} has {medium}, and only text can be read; leave it out.")
        if "function_call" in message:  # OpenAI's form before tools.
            calls = [*calls, message.pop("function_call")]
        message["content"] = _content(index, {"content": None, **given} if calls else given)
        message["role"] = ROLES.get(message["role"], message["role"])
        if calls:
            message["tool_calls"] = [_call(index, call) for call in calls]
        if thought := _reasoning(index, message):
            message["reasoning_content"] = thought
        if "tool_call_id" in message:
            message["tool_call_id"] = call_id(str(message["tool_call_id"]))
        result.append(message)
    return result
