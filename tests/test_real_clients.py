"""The official packages in a loop of two tools, on SmolLM2-135M. It is too small to choose a tool, so each is named."""

import json

import pytest
from scripted_server import ScriptedServer
from test_server_apis import (
    CHAT_TOOLS,
    MESSAGES_TOOLS,
    RESPONSES_TOOLS,
    RESULTS,
    both_ways,
    chat,
    connect_clients,
    dumped,
    message,
    respond,
)

from drafttree import LLM

pytestmark = pytest.mark.real

QUESTION = {"role": "user", "content": "What are the weather and the time in Paris?"}
GREEDY = {"extra_body": {"temperature": 0}}
ANSWER_TOKENS = 8


@pytest.fixture(scope="module")
def server():
    with (
        LLM("HuggingFaceTB/SmolLM2-135M-Instruct", None, device="cpu", threads=1) as llm,
        ScriptedServer(llm) as server,
    ):
        yield connect_clients(server)


def loop_of_chat(server, stream):
    fields = {"messages": [QUESTION], "tools": CHAT_TOOLS, "parallel_tool_calls": False, **GREEDY}
    for name, result in RESULTS.items():
        turn = chat(server, stream, **fields, tool_choice={"type": "function", "function": {"name": name}}).message
        (call,) = turn.tool_calls
        yield call.function.name, json.loads(call.function.arguments)
        fields["messages"] += [*dumped([turn]), {"role": "tool", "tool_call_id": call.id, "content": result}]
    yield chat(server, stream, **fields, tool_choice="none", max_tokens=ANSWER_TOKENS).message.content


def loop_of_responses(server, stream):
    fields = {"input": [QUESTION], "tools": RESPONSES_TOOLS, "parallel_tool_calls": False, **GREEDY}
    for name, result in RESULTS.items():
        response = respond(server, stream, **fields, tool_choice={"type": "function", "name": name})
        (call,) = response.output
        yield call.name, json.loads(call.arguments)
        fields["input"] = [{"type": "function_call_output", "call_id": call.call_id, "output": result}]
        fields["previous_response_id"] = response.id
    yield respond(server, stream, **fields, tool_choice="none", max_output_tokens=ANSWER_TOKENS).output_text


def loop_of_messages(server, stream):
    fields = {"messages": [QUESTION], "tools": MESSAGES_TOOLS, **GREEDY}
    for name, result in RESULTS.items():
        choice = {"type": "tool", "name": name, "disable_parallel_tool_use": True}
        (call,) = message(server, stream, **fields, tool_choice=choice).content
        yield call.name, call.input
        block = {"type": "tool_result", "tool_use_id": call.id, "content": result}
        fields["messages"] += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [block]}]
    yield message(server, stream, **fields, tool_choice={"type": "none"}, max_tokens=ANSWER_TOKENS).content[0].text


@both_ways
def test_every_api_gets_the_same_calls_and_answer(server, stream):
    first, *others = (list(loop(server, stream)) for loop in (loop_of_chat, loop_of_responses, loop_of_messages))
    *calls, answer = first
    assert calls == [(name, {"city": "Paris"}) for name in RESULTS]
    assert answer.strip()
    assert others == [first, first]
    assert all(result in server.prompts[-1] for result in RESULTS.values())
