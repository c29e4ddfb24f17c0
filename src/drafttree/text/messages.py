"""Turns messages as OpenAI's clients write them into what chat templates expect."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.text.calls import QWEN

Message = dict[str, Any]

ROLES = {"developer": "system", "function": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA = ("images", "audio")

TOOL_MANUAL = """You can call these functions:
{tools}

To call one, write its name and arguments in this form. Its result will then be sent to you.
{example}"""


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
        return _json(content)  # A result that was not turned into text.
    if not isinstance(content, list):
        raise DrafttreeError(f"Message {index} is {message!r:.80}; give it a 'role' and a 'content' string.")
    return "\n".join(_part_text(index, part) for part in content)


def _arguments(given: Any) -> Any:
    """An object. Text that is not one, such as that of a call that was cut short, stays as it is."""
    if not isinstance(given, str):
        return given
    try:
        arguments = json.loads(given)
        _json(arguments).encode()  # An escape may stand for half a character.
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
    """Content is one string, arguments are objects if they can be, and no field is None."""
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
        if "tool_call_id" in message:
            message["tool_call_id"] = call_id(str(message["tool_call_id"]))
        result.append(message)
    return result


def with_arguments_as_objects(messages: Sequence[Message]) -> list[Message]:
    """For a template that fails on broken arguments. Their text becomes the one value of an object."""

    def mended(call: Message) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if isinstance(arguments, Mapping):
            return call
        return {**call, "function": {"name": name, "arguments": {"arguments": arguments}}}

    return [
        {**message, "tool_calls": list(map(mended, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_results_joined(messages: Sequence[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from run


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Message], role: str) -> list[Message]:
    """For a template that knows no tools. They are described in the first message, which must have this role."""
    result: list[Message] = []
    for message in _with_results_joined(messages):
        if "tool_calls" in message:
            functions = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
            calls = QWEN.write([(name, given if isinstance(given, str) else _json(given)) for name, given in functions])
            message = {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip("\n")}
        result.append(message)
    if not tools:
        return result
    example = QWEN.write([("function_name", '{"argument_name": "value"}')])
    manual = TOOL_MANUAL.format(tools="\n".join(_json(tool["function"]) for tool in tools), example=example)
    if result[0]["role"] != role:
        return [{"role": role, "content": manual}, *result]
    parts = (result[0]["content"], manual) if role == "system" else (manual, result[0]["content"])
    return [{**result[0], "content": "\n\n".join(parts)}, *result[1:]]
