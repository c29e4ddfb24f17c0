"""Rewrites a chat's earlier turns, so that a template shows their calls, results and reasoning."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from drafttree.text.forms.base import CallForm, as_object
from drafttree.text.forms.reasoning import ReasoningForm
from drafttree.text.forms.values import as_json
from drafttree.text.messages import Message

TOOL_MANUAL = """You can call these functions:
{tools}

To call one, write its name and arguments in this form. Its result will then be sent to you.
{example}"""

RESULT = "<tool_response>\n{}\n</tool_response>"
# Without it, SmolLM2-1.7B repeats its call for ever. It follows only the latest results: if earlier ones had it too,
# the calls after them would teach the model to pass over it.
REMINDER = "If you can now answer, do so in plain words."


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def with_arguments_as_objects(messages: Sequence[Message]) -> list[Message]:
    """For a template that fails on broken arguments. Their text becomes the one value of an object."""

    def mended(call: Message) -> Message:
        return {**call, "function": {**call["function"], "arguments": as_object(call["function"]["arguments"])}}

    return [
        {**message, "tool_calls": list(map(mended, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def with_results_named(messages: Sequence[Message]) -> list[Message]:
    """Gives each result the name of its tool: that of the call with its id, or else of the next call in turn."""
    waiting: dict[str, str] = {}
    result = []
    for message in messages:
        if "tool_calls" in message:
            waiting = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif message["role"] == "tool" and waiting:
            given = message.get("tool_call_id")
            message = {"name": waiting.pop(given if given in waiting else next(iter(waiting))), **message}
        result.append(message)
    return result


def with_one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Splits a turn of several calls into turns of one, each followed by its result."""
    result: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not are_results or not result or len(result[-1].get("tool_calls", ())) < 2:
            result += run
            continue
        turn = result.pop()
        places = {call["id"]: place for place, call in enumerate(turn["tool_calls"])}
        answers: dict[int, list[Message]] = {}
        for place, message in enumerate(run):
            place = places.get(message.get("tool_call_id"), min(place, len(turn["tool_calls"]) - 1))
            answers.setdefault(place, []).append(message)
        for place, single in enumerate(_single_calls(turn)):
            result += [single, *answers.get(place, ())]
    return [single for message in result for single in _single_calls(message)]


def _single_calls(turn: Message) -> list[Message]:
    if "tool_calls" not in turn:
        return [turn]
    first, *more = turn["tool_calls"]
    return [{**turn, "tool_calls": [first]}, *({"role": turn["role"], "content": "", "tool_calls": [c]} for c in more)]


def with_prefaces_as_reasoning(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no place for content before a call."""

    def moved(turn: Message) -> Message:
        thought = "\n\n".join(filter(None, (turn.get("reasoning_content"), turn["content"])))
        return {**_without(turn, "reasoning", "thinking"), "content": "", "reasoning_content": thought}

    return [moved(turn) if "tool_calls" in turn and turn["content"] else turn for turn in messages]


def with_calls_as_text(messages: Sequence[Message], form: CallForm) -> list[Message]:
    """For a template that forgets `tool_calls`. They join the content, as the model would write them."""

    def written(turn: Message) -> Message:
        calls = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in turn["tool_calls"]])
        content = turn["content"] + form.joint + calls if turn["content"] else calls
        return {**_without(turn, "tool_calls"), "content": content}

    return [written(turn) if "tool_calls" in turn else turn for turn in messages]


def with_reasoning_in(messages: Sequence[Message], field: str | None, form: ReasoningForm | None) -> list[Message]:
    """Puts reasoning in the field that a template reads. If there is none, it joins the content between its markers."""

    def moved(turn: Message) -> Message:
        if field:
            return {**turn, field: turn["reasoning_content"]}
        if not form or turn["content"].lstrip().startswith(form.opener):
            return turn
        return {**turn, "content": form.write(turn["reasoning_content"]) + turn["content"]}

    return [moved(turn) if turn["role"] == "assistant" and turn.get("reasoning_content") else turn for turn in messages]


def _with_results_joined(messages: Sequence[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = "\n".join(RESULT.format(message["content"]) for message in run)
            yield {"role": "user", "content": results}
        else:
            yield from run


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Message], form: CallForm, role: str
) -> list[Message]:
    """For a template that knows no tools. They are described in the first message, which must have this role."""
    result = list(_with_results_joined(messages))
    if not tools:
        return result
    if messages and messages[-1]["role"] == "tool":
        result[-1]["content"] += f"\n\n{REMINDER}"
    example = form.write([("function_name", {"argument_name": "value"})])
    manual = TOOL_MANUAL.format(tools="\n".join(as_json(tool["function"]) for tool in tools), example=example)
    if not result or result[0]["role"] != role:
        return [{"role": role, "content": manual}, *result]
    parts = (result[0]["content"], manual) if role == "system" else (manual, result[0]["content"])
    return [{**result[0], "content": "\n\n".join(parts)}, *result[1:]]
