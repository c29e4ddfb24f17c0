"""The API, through OpenAI's own client, which checks each answer against its types."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from serving import Served
from test_structure import SCHEMA, TOOLS
from tiny import END, TEMPLATE

from drafttree import LLM, SamplingParams, Speculation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CHAT = [{"role": "user", "content": "Hi"}]
ASK = {"model": "tiny", "seed": 7, "max_tokens": 24}
OPTIONS = {"template": TEMPLATE + "{{ ending }}{# </think> #}", "max_position_embeddings": 2048}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    models = "--model", checkpoint(**OPTIONS), "--draft", checkpoint(disturb=0.015)
    with Served(
        tmp_path_factory.mktemp("server"), *models, "--method", "tree", "--budget", "5", key="sesame"
    ) as served:
        yield served


@pytest.fixture(scope="module")
def expect(checkpoint):
    llm = LLM(checkpoint(**OPTIONS), None, prefix_cache=False)

    def expect(prompt=CHAT, options=None, **fields):
        params = SamplingParams(**{"seed": 7, "max_tokens": 24} | fields)
        return llm.generate(prompt, params, Speculation("plain"), chat_template_kwargs=options)

    return expect


def test_a_chat_equals_the_library_streamed_or_not(server, expect):
    fields = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": -0.3}
    expected = expect(**fields, top_k=30, logit_bias={50: 2, END: -100}, logprobs=2)
    fields |= {"logit_bias": {"50": 2, str(END): -100}, "logprobs": True, "top_logprobs": 2}
    ask = ASK | fields | {"messages": CHAT, "extra_body": {"top_k": 30}}
    whole = server.client.chat.completions.create(**ask)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.model) == (expected.text, "length", "tiny")
    assert [token.logprob for token in choice.logprobs.content] == expected.logprobs
    assert [[t.logprob for t in token.top_logprobs] for token in choice.logprobs.content] == [
        list(top.values()) for top in expected.top_logprobs
    ]
    assert bytes(b for token in choice.logprobs.content for b in token.bytes).decode(errors="replace") == expected.text
    read = expected.stats.prompt_tokens
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (read, 24, read + 24)

    *chunks, last = server.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], read + 24)
    assert last.usage.prompt_tokens_details.cached_tokens == read - 1


def test_n_counts_up_from_the_seed_and_stops_apply(server, expect):
    stop = expect().text[5:7]
    answer = server.client.chat.completions.create(**ASK, messages=CHAT, n=3, stop=stop)
    expected = [expect(seed=seed, stop=stop) for seed in (7, 8, 9)]
    assert [(c.index, c.message.content, c.seed) for c in answer.choices] == [
        (index, result.text, result.seed) for index, result in enumerate(expected)
    ]
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.total_tokens == expected[0].stats.prompt_tokens + sum(len(r.token_ids) for r in expected)


def test_parts_template_options_and_reasoning(server, expect):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"speaker": "owl", "ending": "<think>"}
    ask = ASK | {"messages": parts, "extra_body": {"chat_template_kwargs": options}}
    message, expected = server.client.chat.completions.create(**ask).choices[0].message, expect(options=options)
    assert (message.reasoning_content, message.content) == (expected.text.lstrip(), "")
    deltas = [chunk.choices[0].delta for chunk in server.client.chat.completions.create(**ask, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning_content


def test_completions_take_every_kind_of_prompt(server, expect):
    for prompt, each in (("Hi", ["Hi"]), ([5, 6], [[5, 6]]), (["Hi", "Ho"], ["Hi", "Ho"]), ([[5], [6]], [[5], [6]])):
        answer = server.client.completions.create(model="tiny", prompt=prompt, seed=7, n=2)
        assert [c.text for c in answer.choices] == [expect(p, seed=s, max_tokens=16).text for p in each for s in (7, 8)]


def test_echo_scores_the_prompt(server, expect):
    letters = dict.fromkeys(range(66, 90), 50)
    expected = expect("Aé b", logprobs=1, prompt_logprobs=1, logit_bias=letters)
    ask = ASK | {"prompt": "Aé b", "echo": True, "logprobs": 1, "logit_bias": letters}
    client = server.client.with_options()
    client._strict_response_validation = False  # Its types lack the null that OpenAI sends for the first token.
    (choice,) = client.completions.create(**ask).choices
    assert choice.text == "Aé b" + expected.text
    assert choice.logprobs.token_logprobs == [None, *expected.prompt_logprobs, *expected.logprobs]
    assert choice.logprobs.tokens[:5] == ["A", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, *range(2, 28)]
    pieces = [chunk.choices[0] for chunk in client.completions.create(**ask, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [at for piece in pieces for at in piece.logprobs.text_offset] == choice.logprobs.text_offset
    scored = client.completions.create(**ask | {"max_tokens": 0})
    assert (scored.choices[0].text, scored.usage.completion_tokens) == ("Aé b", 0)
    assert scored.choices[0].logprobs.token_logprobs == [None, *expected.prompt_logprobs]


def test_schemas_and_tools(server):
    create, ask = server.client.chat.completions.create, ASK | {"max_tokens": 400, "messages": CHAT}
    ask["extra_body"] = {"chat_template_kwargs": {"ending": "</think>"}}
    wrapped = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA, "strict": True}}
    jsonschema.validate(json.loads(create(**ask, response_format=wrapped).choices[0].message.content), SCHEMA)

    ask |= {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "order"}}}
    (choice,) = create(**ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "order")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    deltas = [delta for chunk in create(**ask, stream=True) for delta in chunk.choices[0].delta.tool_calls or ()]
    assert [(d.index, d.id, d.function.name) for d in deltas if d.id] == [(0, call.id, "order")]
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments
    chat = [*CHAT, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert create(**ASK, messages=chat, tools=TOOLS).choices


def test_a_seeded_request_is_the_same_among_fifteen_others(server, expect):
    def ask(seed):
        answer = server.client.completions.create(**ASK | {"seed": seed, "max_tokens": 80}, prompt="Hi " * seed)
        return answer.choices[0].text

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(1, 17))) == [
            expect("Hi " * s, seed=s, max_tokens=80).text for s in range(1, 17)
        ]
    assert 0 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")
    for name in ("first_token_seconds", "request_seconds", "token_seconds", "tree_nodes", "tokens_per_pass"):
        assert server.metric(f"{name}_sum") > 0


def test_every_route_but_health_needs_the_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    assert server.call("/health", headers={})[0] == 200
    for headers in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "sesame"}):
        for path in ("/metrics", "/v1/models", "/v1/completions", "/health/", "/docs"):
            status, body = server.call(path, headers=headers)
            assert (status, json.loads(body)["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").chat.completions.create(**ASK, messages=CHAT)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "gpt-4"}, 404, "ask for 'tiny'"),
        ({"messages": []}, 400, "messages is []"),
        ({"messages": [{"role": "user"}]}, 400, "Message 0"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "context_length_exceeded"),
        ({"temperature": "hot"}, 400, "temperature is 'hot'"),
        ({"n": 17}, 400, "n is 17"),
        ({"max_tokens": 0}, 400, "max_tokens is 0"),
        ({"top_logprobs": 3}, 400, "set logprobs"),
        ({"logit_bias": {"999": 1}}, 400, "999"),
        ({"stop": ["a"] * 257}, 400, "at most 256"),
        ({"colour": "red"}, 400, "'colour' is not supported"),
        ({"user": "x" * 3_000_000}, 413, "2097152 bytes"),
        ({"response_format": json.loads('{"items": ' * 40 + "{}" + "}" * 40)}, 400, "deeper than 32"),
    ],
)
def test_a_mistake_gets_an_error_in_openais_shape(server, change, status, words):
    found, body = server.call("/v1/chat/completions", {"messages": CHAT, "stream": True} | change)
    assert (found, set(json.loads(body)["error"])) == (status, {"message", "type", "param", "code"})
    assert words in body.decode()


def test_the_log_gives_reasons_and_holds_no_prompt(server):
    mistakes = {"temperature": "secret"}, {"messages": [{"content": "a; secret"}]}, {"hue": "secret"}, {"model": "big"}
    for fields in ({}, *mistakes):
        server.call("/v1/chat/completions?secret", ASK | {"messages": [{"role": "user", "content": "secret"}]} | fields)
    assert server.call("/v1/embeddings%0Aforged?secret")[0] == 404
    assert server.call("/v1/models", headers={"x-api-key": "secret"})[0] == 401
    assert "/v1/chat/completions 400" in server.log
    for reason in ("temperature is ...", "Message 0 is ...", "The field hue is not supported", "model 'big' is not"):
        assert reason in server.log
    assert "/v1/embeddings\\nforged 404" in server.log
    assert "/v1/models 401: The API key is missing or wrong" in server.log
    assert "secret" not in server.log
    assert "sesame" not in server.log
