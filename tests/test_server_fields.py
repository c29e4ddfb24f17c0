"""Requests as the clients of other engines write them, and pages in a browser."""

import json
import math

import pytest
from serving import Served
from test_structure import CHAT

from drafttree import SamplingParams
from drafttree.server.apis.chat import ChatBody
from drafttree.server.apis.completions import CompletionBody
from drafttree.server.bodies import parse_body
from drafttree.server.encoding import encode, encode_in_parts
from drafttree.server.failure import Failure

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SCHEMA = {"const": "yes"}
ALLOWED = "http://localhost:3000"


def params(fields, kind=ChatBody):
    prompt = {"messages": CHAT} if kind is ChatBody else {"prompt": "Hi"}
    return parse_body(kind, json.dumps(prompt | fields).encode()).spec.params(SamplingParams())


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    flags = "--model", checkpoint(), "--threads", "1", "--cors-origins", f"{ALLOWED}/,app://editor", "--max-queue", "0"
    with Served(tmp_path_factory.mktemp("server"), *flags) as served:
        yield served


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"n_predict": 5, "max_tokens": 5.0, "max_new_tokens": 5}, {"max_tokens": 5}),
        ({"options": {"num_predict": 5, "top_k": 40.0, "num_ctx": 8192}}, {"max_tokens": 5, "top_k": 40}),
        ({"max_tokens": -1, "top_k": -1}, {"top_k": 0}),
        ({"stop": ""}, {"stop": []}),
        ({"stop_sequences": ["", *"abcdefghijklmnopq"]}, {"stop": [*"abcdefghijklmnopq"]}),
        ({"ban_eos_token": True, "random_seed": 3}, {"ignore_eos": True, "seed": 3}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {5: 1.5, 6: -math.inf}}),
        ({"skip_special_tokens": False, "stop_token_ids": [4]}, {"skip_special_tokens": False, "stop_token_ids": [4]}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"logprobs": 3}, {"logprobs": 3}),
        ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "repeat_last_n": 64, "grammar": ""}, {}),
        ({"verbosity": "low", "spaces_between_special_tokens": True, "echo": False, "colour": None}, {}),
    ],
)
def test_other_engines_fields(given, meant):
    assert params(given) == SamplingParams(**meant)


def test_a_completion_without_a_limit_is_not_cut_at_sixteen():
    assert params({"max_tokens": -1, "logprobs": False}, CompletionBody) == SamplingParams()


@pytest.mark.parametrize(
    "given",
    [
        {"json_schema": SCHEMA},
        {"guided_json": SCHEMA},
        {"structured_outputs": {"json": SCHEMA}},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
    ],
)
def test_a_schema_in_another_field(given):
    assert params(given)._structure().schema == SCHEMA


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"mirostat": 2}, "mirostat is 2"),
        ({"grammar": "root ::= [a-z]"}, "grammar is"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n is 64"),
        ({"options": {"colour": 1}}, "'colour' is not supported"),
        ({"n_predict": 5, "max_tokens": 6}, "n_predict and max_tokens"),
        ({"structured_outputs": {"json": SCHEMA, "regex": "a"}}, "structured_outputs"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(given, words):
    with pytest.raises(Failure, match=words):
        params(given)


def test_more_prompts_than_the_engine_runs_and_the_name_in_any_case(server, llm):
    prompts = [f"Hi {number}" for number in range(40)]
    answer = server.client.completions.create(model="TINY", prompt=prompts, seed=1, max_tokens=4, n=2)
    expected = [llm.generate(text, SamplingParams(seed=seed, max_tokens=4)).text for text in prompts for seed in (1, 2)]
    assert [choice.text for choice in answer.choices] == expected


def test_a_seed_of_minus_one_is_random_for_every_choice(server):
    answers = [server.client.completions.create(model="tiny", prompt="Hi", seed=-1, n=2) for _ in range(2)]
    assert len({choice.seed for answer in answers for choice in answer.choices}) == 4


def test_keywords_that_are_left_out_are_named_in_the_answer(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"format": "path"}}}}}]
    ask = {"model": "tiny", "messages": CHAT, "tools": tools, "max_tokens": 3}
    first, *_ = server.client.chat.completions.create(**ask, stream=True)
    expected = ["The tool f has keywords that are not enforced: format."]
    assert server.client.chat.completions.create(**ask).warnings == first.warnings == expected


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        (None, "anything", 200),
        (ALLOWED, "127.0.0.1:1", 200),
        ("app://editor", "127.0.0.1:1", 200),
        ("http://127.0.0.1:1", "127.0.0.1:1", 200),
        ("http://[::1]:1", "[::1]:1", 200),
        ("http://localhost:1", "localhost:1", 200),
        ("http://localhost:2", "localhost:1", 403),
        ("https://page.example", "127.0.0.1:1", 403),
        ("http://rebound.example:1", "rebound.example:1", 403),
        ("null", "127.0.0.1:1", 403),
    ],
)
def test_only_our_own_pages_and_allowed_ones_may_post(server, origin, host, status):
    headers = {"Content-Type": "text/plain", "Host": host} | ({"Origin": origin} if origin else {})
    assert server.call("/v1/completions", {"prompt": "Hi"}, headers)[0] == status


def test_a_preflight_is_answered_for_an_allowed_origin(server):
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, status in ((ALLOWED, 200), ("https://page.example", 403)):
        assert server.call("/v1/completions", None, headers | {"Origin": origin}, "OPTIONS")[0] == status


def test_encoding_in_parts_changes_no_byte():
    logprobs = {"tokens": [{"é": [n]} for n in range(600)], "none": [], "null": None}
    payload = {"id": "a", "choices": [{"logprobs": logprobs, "message": {"tool_calls": [{}]}}] * 2, "usage": {}}
    assert encode_in_parts(payload) == encode(payload)
