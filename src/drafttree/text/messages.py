"""Turns messages as OpenAI's clients write them into what chat templates expect."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.text.calls import QWEN

Message = dict[str, Any]

TOOL_MANUAL = """You can call these functions:
{tools}

To call one, write its name and arguments in this form. Its result will then be sent to you.
{example}"""


def call_id(seed: str) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return seed if len(seed) == 9 and seed.isalnum() else hashlib.sha256(ascii(seed).encode()).hexdigest()[:9]


def _text(index: int, content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        text = part.get(part["type"]) if isinstance(part, Mapping) and part.get("type") in ("text", "refusal") else None
        if not isinstance(text, str):
            raise DrafttreeError(f'Message {index} has the part {part!r:.80}; give {{"type": "text", "text": ...}}.')
        texts.append(text)
    return "\n".join(texts)


def _call(index: int, call: Any) -> Message:
    try:
        function = call.get("function", call)
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DrafttreeError(
            f"Message {index} has the tool call {call!r:.120}; give it a function with a name and arguments in JSON."
        ) from error
    function = {"name": name, "arguments": arguments}
    return {"id": call_id(str(call.get("id"))), "type": "function", "function": function}


def normalized(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Content is one string, arguments are objects, and no field is None."""
    result = []
    for index, given in enumerate(messages):
        message = {key: value for key, value in given.items() if value is not None}
        calls = message.pop("tool_calls", None) or []
        content = message.get("content", "" if calls else None)
        if not (isinstance(message.get("role"), str) and isinstance(content, str | list) and isinstance(calls, list)):
            raise DrafttreeError(f"Message {index} is {given!r:.80}; give it a 'role' and a 'content' string.")
        message["content"] = _text(index, content)
        if message["role"] == "developer":
            message["role"] = "system"
        if calls:
            message["tool_calls"] = [_call(index, call) for call in calls]
        if "tool_call_id" in message:
            message["tool_call_id"] = call_id(str(message["tool_call_id"]))
        result.append(message)
    return result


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
            functions = [call["function"] for call in message["tool_calls"]]
            calls = QWEN.write([(function["name"], _json(function["arguments"])) for function in functions])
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
