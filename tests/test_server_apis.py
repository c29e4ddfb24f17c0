"""The three APIs through the official packages, with every answer and event checked against their types."""

import json
import random
import threading
from contextlib import closing
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import anthropic
import openai
import pytest
from scripted_server import KEY, TEMPLATE, ScriptedServer, call_text
from serving import wait_for

from drafttree import LLM, SamplingParams, Speculation
from drafttree.server.apis.responses.store import ResponseStore, Stored
from drafttree.server.apis.responses.tools import CustomInput
from drafttree.server.app import BODIES
from drafttree.server.failure import Failure
from drafttree.server.listen import Server, bind, url_of
from drafttree.server.replica import Replica
from drafttree.server.settings import Defaults, Settings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
FUNCTIONS = [{"name": name, "description": "For a city", "parameters": CITY} for name in ("weather", "clock")]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [{"name": f["name"], "description": f["description"], "input_schema": CITY} for f in FUNCTIONS]
HI = [{"role": "user", "content": "Hi"}]
PARIS, ROME = call_text("weather", city="Paris"), call_text("clock", city="Rome")
LOOP = (f"<think>Ask.</think>Wait.\n{PARIS}", ROME, "Sunny, at noon.")
RESULTS = {"weather": "sunny", "clock": "noon"}
ROUTES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}
ORIGIN = "http://localhost:3000"

both_ways = pytest.mark.parametrize("stream", [False, True])


def connect_clients(server):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    server.openai = server.enter_context(openai.OpenAI(base_url=server.url, **options))
    server.anthropic = server.enter_context(anthropic.Anthropic(base_url=server.root, **options))
    return server


@pytest.fixture(scope="module")
def server(checkpoint):
    llm = LLM(checkpoint(max_position_embeddings=4096), None, threads=1, chat_template=TEMPLATE)
    with llm, ScriptedServer(llm, max_body_bytes=100_000, cors_origins=[ORIGIN]) as server:
        yield connect_clients(server)


@pytest.fixture(autouse=True)
def no_script_is_left(server):
    server.say()


def chat(server, stream, **fields):
    if not stream:
        return server.openai.chat.completions.create(model="tiny", **fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(model="tiny", stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(server, stream, **fields):
    if not stream:
        return server.openai.responses.create(model="tiny", **fields)
    with server.openai.responses.stream(model="tiny", **fields) as events:
        events = list(events)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        is_cut_call = item.status == "incomplete" and item.type.endswith("call")
        assert own[0].type == "response.output_item.added"
        assert (own[-1].type == "response.output_item.done") != is_cut_call
    return response


def message(server, stream, **fields):
    fields = {"model": "tiny", "max_tokens": 400} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def dumped(items):
    return [item.model_dump(exclude_none=True, warnings=False) for item in items]


def loop_of_chat(server, stream):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    while (choice := chat(server, stream, messages=messages, tools=CHAT_TOOLS)).finish_reason == "tool_calls":
        (call,) = choice.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]}
        messages += [*dumped([choice.message]), result]
    return choice.message.content


def loop_of_responses(server, stream, recalls_by="items"):
    fields = {"input": HI, "instructions": "Be brief.", "tools": RESPONSES_TOOLS}
    while (call := (response := respond(server, stream, **fields)).output[-1]).type == "function_call":
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULTS[call.name]}
        references = [{"type": "item_reference", "id": item.id} for item in response.output]
        if response.output[0].type == "reasoning":
            references[0] |= {"type": "reasoning", "summary": []}  # As LangChain sends it back from a stream.
        fields |= {
            "items": {"input": [*fields["input"], *dumped(response.output), result], "store": False},
            "references": {"input": [*fields["input"], *references, result]},
            "previous": {"input": [result], "previous_response_id": response.id},
        }[recalls_by]
    return response.output_text


def loop_of_messages(server, stream):
    fields = {"messages": list(HI), "system": "Be brief.", "tools": MESSAGES_TOOLS}
    while (answer := message(server, stream, **fields)).stop_reason == "tool_use":
        call = answer.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[call.name]}
        fields["messages"] += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
    assert answer.stop_reason == "end_turn"
    return answer.content[0].text


@both_ways
def test_every_api_finishes_a_loop_of_two_tools_with_the_same_prompts(server, stream):
    loops = [(loop_of_chat,), (loop_of_messages,)]
    loops += [(loop_of_responses, way) for way in ("items", "references", "previous")]
    prompts = set()
    for loop, *arguments in loops:
        server.say(*LOOP)
        assert loop(server, stream, *arguments) == LOOP[-1]
        prompts.add(tuple(server.prompts[-3:]))
    ((*_, last),) = prompts
    assert all(part in last for part in ("Be brief.", "Ask.", "Wait.", '"Paris"', "sunny", '"Rome"', "noon"))


@both_ways
@pytest.mark.parametrize("has_tools", [False, True])
def test_one_seeded_request_gives_the_same_tokens_everywhere(server, stream, has_tools):
    def tokens():
        return server.last_request.tokens

    def tools(listed, choice):
        return {"tools": listed, "tool_choice": choice} if has_tools else {}

    sampling = {"seed": 5, "temperature": 0.8, "top_p": 0.9, "top_k": 50}
    params = SamplingParams(**sampling, max_tokens=90, **tools(CHAT_TOOLS, "required"))
    options = {"enable_thinking": False}
    result = server.llm.generate(HI, params, Speculation("plain"), chat_template_kwargs=options)
    expected, ask = tokens(), {"extra_body": sampling}

    choice = chat(
        server, stream, messages=HI, max_tokens=90, reasoning_effort="none", **ask, **tools(CHAT_TOOLS, "required")
    )
    assert tokens() == expected
    ask_responses = {"input": "Hi", "max_output_tokens": 90, "reasoning": {"effort": "none"}}
    response = respond(server, stream, **ask_responses, **ask, **tools(RESPONSES_TOOLS, "required"))
    assert tokens() == expected
    ask_messages = {"messages": HI, "max_tokens": 90, "thinking": {"type": "disabled"}}
    block = message(server, stream, **ask_messages, **ask, **tools(MESSAGES_TOOLS, {"type": "any"})).content[0]
    assert tokens() == expected
    if has_tools:
        arguments = result.tool_calls[0].arguments
        assert choice.message.tool_calls[0].function.arguments == response.output[0].arguments == arguments
        assert block.input == json.loads(arguments)
    else:
        assert choice.message.content == response.output_text == block.text == result.content


def test_calls_stream_in_pieces_and_the_clients_done_events_fire(server):
    server.say(f"{PARIS}\n{ROME}")
    with server.openai.chat.completions.stream(model="tiny", messages=HI, tools=CHAT_TOOLS) as stream:
        events = [event for event in stream if event.type.startswith("tool_calls")]
    done = [(event.name, json.loads(event.arguments)) for event in events if event.type.endswith("done")]
    assert done == [("weather", {"city": "Paris"}), ("clock", {"city": "Rome"})]
    assert len([event for event in events if event.index == 0 and getattr(event, "arguments_delta", "")]) > 1


@both_ways
def test_a_call_that_is_cut_short_is_never_reported_as_done(server, stream):
    limit = PARIS.index("ris")
    server.say(PARIS, PARIS, PARIS)
    assert chat(server, stream, messages=HI, tools=CHAT_TOOLS, max_tokens=limit).finish_reason == "length"
    response = respond(server, stream, input="Hi", tools=RESPONSES_TOOLS, max_output_tokens=limit)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    answer = message(server, stream, messages=HI, tools=MESSAGES_TOOLS, max_tokens=limit)
    assert (answer.stop_reason, answer.content[0].input) == ("max_tokens", {})


@both_ways
def test_schemas_stops_reasoning_and_usage(server, stream):
    schema = {"type": "json_schema", "schema": {"const": {"a": 1}}}
    response = respond(
        server, stream, input="Hi", text={"format": schema | {"name": "a"}}, reasoning={"effort": "none"}
    )
    answer = message(server, stream, messages=HI, output_config={"format": schema}, thinking={"type": "disabled"})
    assert json.loads(response.output_text) == json.loads(answer.content[0].text) == {"a": 1}

    server.say(*["<think>Hmm.</think>One, two, three"] * 2)
    response = respond(server, stream, input="Count", reasoning={"effort": "low", "summary": "auto"})
    assert [(item.type, item.content[0].text) for item in response.output] == [
        ("reasoning", "Hmm."),
        ("message", "One, two, three"),
    ]
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (35, 4)
    ask = {"messages": [{"role": "user", "content": "Count"}]}
    answer = message(server, stream, **ask, stop_sequences=["four", ", th"])
    assert (answer.content[0].thinking, answer.content[1].text) == ("Hmm.", "One, two")
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", ", th")
    counted = server.anthropic.messages.count_tokens(model="tiny", **ask).input_tokens
    assert counted == response.usage.input_tokens
    assert (answer.usage.input_tokens, answer.usage.cache_read_input_tokens) == (1, counted - 1)


def test_a_final_message_is_continued(server):
    messages = [*HI, {"role": "assistant", "content": "1, 2,"}]
    server.say(" 3", " 3")
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(server, False, messages=messages, extra_body=flags).message.content == " 3"
    assert message(server, False, messages=messages).content[0].text == " 3"
    assert server.prompts[-1] == server.prompts[-2]
    assert server.prompts[-1].endswith("assistant:1, 2,")


@both_ways
def test_a_request_in_the_manner_of_codex(server, stream):
    patch = 'Add "é" \\ 😀\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "mcp__maps__", "description": "Maps", "tools": RESPONSES_TOOLS},
        {"type": "web_search"},
    ]
    items = [
        {"role": role, "content": [{"type": "input_text", "text": role}]} for role in ("developer", "user", "user")
    ]
    fields = {"instructions": "Code.", "tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    fields |= {"prompt_cache_key": "1", "text": {"verbosity": "low"}, "extra_body": {"client_metadata": {"a": "b"}}}
    server.say(f"{call_text('apply_patch', input=patch)}\n{call_text('mcp__maps__clock', city='Rome')}", "Done")
    response = respond(server, stream, input=items, **fields)
    custom, function = response.output
    assert (custom.type, custom.input, function.namespace, function.name) == (
        "custom_tool_call",
        patch,
        "mcp__maps__",
        "clock",
    )
    assert [word in warning for word, warning in zip(("grammar", "web_search"), response.warnings, strict=False)] == [
        True
    ] * 2
    assert all(part in server.prompts[-1] for part in ("start: /.+/", "system:Code.\n\ndeveloper", "user:user\n\nuser"))

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "Fine"} for call in response.output]
    respond(server, stream, input=[*items, *dumped(response.output), *results, items[0]], **fields)
    assert all(part in server.prompts[-1] for part in ('clock", "arguments"', '{"input": "Add', "user:developer"))
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.retrieve(response.id)


def test_a_custom_tools_input_is_decoded_at_every_piece_size():
    text = 'a"\\\n😀é\\u'
    for arguments in (json.dumps({"input": text}), json.dumps({"input": text}, ensure_ascii=False, indent=1)):
        for size in range(1, len(arguments)):
            decoder = CustomInput()
            assert "".join(decoder.add(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


def test_a_request_in_the_manner_of_claude_code(server):
    def ask(stamp):
        cached = {"cache_control": {"type": "ephemeral"}}
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"
        image = {"type": "image", "source": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image], "is_error": True}
        return {
            "system": [{"type": "text", "text": header}, {"type": "text", "text": "Code.", **cached}],
            "messages": [
                *HI,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]},
                {"role": "user", "content": [result, {"type": "text", "text": "Go on", **cached}]},
                {"role": "system", "content": "Hurry."},
            ],
            "tools": [MESSAGES_TOOLS[1] | cached, {"type": "web_search_20250305", "name": "web_search"}],
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "me"},
            "max_tokens": 32000,
        }

    server.say("Yes", "Yes")
    answers = [server.post("/v1/messages?beta=true", ask(stamp))[1] for stamp in ("a1", "b2")]
    assert (answers[1]["usage"]["input_tokens"], len(answers[1]["warnings"])) == (1, 2)
    assert all(part in server.prompts[-1] for part in ("system:Code.", "Error: [A part", "user:Go on\n\nHurry."))
    assert server.last_request.sampler.params.parallel_tool_calls is False
    counted = server.post("/v1/messages/count_tokens", ask("c3") | {"max_tokens": None})[1]
    assert counted == {"input_tokens": len(server.last_request.prompt)}


def test_stored_responses_are_found_deleted_and_bounded(server):
    responses = server.openai.responses
    first = responses.create(model="tiny", input=[HI[0] | {"label": "x" * 60_000}], max_output_tokens=2)
    assert responses.retrieve(first.id) == first
    body = {"previous_response_id": first.id, "input": "Hi", "user": "x" * 60_000}
    assert server.post("/v1/responses", body)[0] == 413
    responses.delete(first.id)
    assert server.post("/v1/responses", body)[1]["error"]["code"] == "previous_response_not_found"

    for store in (ResponseStore(max_bytes=7), ResponseStore(max_responses=2)):
        for id in "abc":
            store.put(id, Stored(b"1", b"2", [b"3"]))
            store.get("a")
        with pytest.raises(Failure):
            store.get("b")
        assert store.get("c")


@pytest.mark.parametrize("path", ROUTES)
def test_answers_carry_timings(server, path):
    server.say(*["abcdefgh" * 4] * 2)
    answer = server.post(path, ROUTES[path])[1]
    last = [line for line in server.post(path, ROUTES[path] | {"stream": True})[1].splitlines() if "timings" in line]
    streamed = json.loads(last[0].removeprefix("data: "))
    for timings in (answer["timings"], streamed.get("response", streamed)["timings"]):
        assert timings["cache_n"] + timings["prompt_n"] == len(server.last_request.prompt)
        assert 10 < timings["draft_n_accepted"] <= timings["draft_n"]
        assert (timings["predicted_n"], timings["predicted_per_second"] > 0) == (33, True)


def test_models_give_the_context_size(server):
    assert [model.max_model_len for model in server.openai.models.list()] == [4096]
    assert [model.max_input_tokens for model in server.anthropic.models.list()] == [4096]


@pytest.mark.parametrize(
    ("path", "sign"), list(zip(ROUTES, (b": keep-alive", b"event: response.in_progress", b"event: ping"), strict=True))
)
def test_a_waiting_stream_sends_keep_alives(server, monkeypatch, path, sign):
    for module in ("handler", "replica"):
        monkeypatch.setattr(f"drafttree.server.{module}.QUIET_SECONDS", 0.01)
    server.say("Late")
    request = Request(server.root + path, json.dumps(ROUTES[path] | {"stream": True}).encode(), {"x-api-key": KEY})
    with server.llm._runtime.loop.between_steps():
        stream = urlopen(request, timeout=20)
        for _ in range(3):
            assert any(line.strip() == sign for line in stream)
    with stream:
        assert b"timings" in stream.read()


def test_a_failure_inside_a_stream_reaches_each_client(server, monkeypatch):
    monkeypatch.setattr(server.llm._runtime.ops, "embed", lambda *_: 1 / 0)
    for ask, fields in ((chat, {"messages": HI}), (respond, {"input": "Hi"}), (message, {"messages": HI})):
        with pytest.raises((openai.APIError, anthropic.APIError), match="cut short"):
            ask(server, True, **fields)
    last = server.post("/v1/responses", {"input": "Hi", "stream": True})[1].rpartition("data: ")[2]
    assert openai.types.responses.ResponseFailedEvent.model_validate_json(last).response.status == "failed"


@pytest.mark.parametrize("path", [*BODIES, "/v1/responses"])
def test_every_route_has_the_key_the_limits_and_a_preflight(server, path):
    refusals = {
        401: server.post(path, {}, {"x-api-key": "wrong"}),
        403: server.post(path, {}, {"x-api-key": KEY, "Origin": "https://page.example"}),
        413: server.post(path, {"user": "x" * 100_000}),
    }
    for expected, (status, body) in refusals.items():
        assert status == expected
        if path.startswith("/v1/messages"):
            anthropic.types.ErrorResponse.model_validate(body)
        else:
            assert set(body["error"]) == {"message", "type", "param", "code"}
    asks = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    with urlopen(Request(server.root + path, None, asks, method="OPTIONS"), timeout=20) as answer:
        assert answer.headers["Access-Control-Allow-Origin"] == ORIGIN


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "x" * 5000}]}, "prompt is too long"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text"),
        ("/v1/messages", {"mcp_servers": [{}]}, "'mcp_servers' is not supported"),
        ("/v1/messages", {"n": 2}, "n is 2"),
        ("/v1/responses", {"input": []}, "input is empty"),
        ("/v1/responses", {"input": [{"type": "web_search_call"}]}, "Input item 0"),
        ("/v1/responses", {"background": True}, "background is True"),
        ("/v1/responses", {"tools": [{"type": "function"}]}, "A tool is"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(server, path, change, words):
    status, body = server.post(path, ROUTES[path] | change)
    assert (status, words in body["error"]["message"]) == (400, True)


def test_nonsense_is_never_the_servers_fault(server):
    def mutated(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
            return rng.choice([None, -1, True, "", "x", [], [[]], [None], [{}], {}, {"type": []}, {"type": "text"}])
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = mutated(value[key])
        return copy

    rng, text = random.Random(0), {"type": "text", "text": "a"}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text]}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result, text]}]
    items = [
        {"type": "reasoning", "content": [text]},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [text]},
    ]
    namespace = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": text}]}
    conversation = {"messages": HI + turns, "system": [text], "tools": [{"name": "f"}], "tool_choice": {"type": "none"}}
    bodies = {
        "/v1/messages/count_tokens": conversation | {"thinking": {"type": "enabled"}, "output_config": {"effort": "a"}},
        "/v1/responses": {"input": HI + items, "tools": [namespace], "tool_choice": "none", "text": {"format": text}},
    }
    for path, body in bodies.items():
        statuses = set()
        for _ in range(80):
            server.say("")
            statuses.add(server.post(path, mutated(body))[0])
        assert {200, 400} <= statuses <= {200, 400, 404}


def test_while_the_model_loads_health_is_503_and_requests_wait(llm):
    def status(path, body=None):
        try:
            with urlopen(url_of(listener).replace("/v1", path), body, timeout=20) as answer:
                return answer.status
        except HTTPError as error:
            return error.status

    front, statuses = Server(Settings(names=["tiny"])), []
    with bind("127.0.0.1", 0) as listener, closing(Replica(llm, Defaults())) as replica, front.running(listener):
        early = threading.Thread(target=lambda: statuses.append(status("/v1/completions", b'{"prompt": "Hi"}')))
        early.start()
        wait_for(lambda: front._admission.choices)
        assert (status("/health"), status("/metrics"), statuses) == (503, 200, [])
        front.open(replica)
        early.join()
        assert (status("/health"), statuses) == (200, [200])
