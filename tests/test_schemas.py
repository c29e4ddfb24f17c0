"""A grammar allows every valid document, however a model spells it, and no invalid one."""

import json
import random
import warnings
from decimal import Decimal

import jsonschema
import numpy as np
import pytest
from schemas import CASES, WIDE, record, text
from test_structure import CHAT, TOOLS, dictate, family, scripted  # noqa: F401
from tiny import END

from drafttree import DrafttreeError, SamplingParams
from drafttree.text.forms.base import AnswerForm
from drafttree.text.forms.json_calls import QWEN

SPELLINGS = [
    {"ensure_ascii": ascii_only, **layout}
    for ascii_only in (False, True)
    for layout in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"})
]


def lenient(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": False}}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def grammar(llm, response_format):
    return llm._runtime.intake.prepare(CHAT, SamplingParams(response_format=response_format), None, None).grammar


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))


def accepts(llm, compiled, answer):
    matcher = compiled.matcher.deep_copy()
    return all(token in allowed(matcher) and matcher.consume_token(token) for token in [*llm.encode(answer), END])


def shuffled(rng, value):
    if isinstance(value, dict):
        return {key: shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}
    return [shuffled(rng, item) for item in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def llm(family):  # noqa: F811
    return family("no tools")


@pytest.mark.parametrize("name", CASES)
def test_valid_documents_pass_in_any_order_and_spelling(llm, name):
    schema, valid, invalid = CASES[name]
    compiled, rng = grammar(llm, lenient(schema)), random.Random(0)
    for document in valid + invalid:
        for spelling in SPELLINGS:
            answer = json.dumps(shuffled(rng, document), **spelling)
            assert accepts(llm, compiled, answer) == any(document is other for other in valid), answer


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("zod", "collections", "counted map")])
def test_random_walks_never_get_stuck_and_end_in_valid_documents(llm, name):
    """Left out are those with keywords that are not enforced or that the validator lacks, and with repeatable keys."""
    schema, rng = CASES[name][0], random.Random(0)
    compiled, weights = grammar(llm, lenient(schema)), dict.fromkeys([*llm.encode('"]},'), END], 20)
    for _ in range(25):
        matcher, tokens = compiled.matcher.deep_copy(), []
        while tokens[-1:] != [END]:
            assert len(tokens) < 20_000
            choices = allowed(matcher).tolist()
            tokens += rng.choices(choices, [weights.get(token, 1) for token in choices])
            assert matcher.consume_token(tokens[-1]), llm._runtime.tokenizer.decode(tokens)
        jsonschema.validate(json.loads(llm._runtime.tokenizer.decode(tokens)), schema)


def test_bounds_on_numbers_are_exact_in_both_notations(llm):
    rng = random.Random(0)

    def number():
        return Decimal(rng.choice([0, 1, 10, 15, 99, 101, 999])).scaleb(rng.randint(-3, 2)) * rng.choice([1, -1])

    for _ in range(25):
        low, high = sorted([number(), number()])
        exclusive = rng.random() < 0.5
        schema = {
            "type": "number",
            "exclusiveMinimum" if exclusive else "minimum": float(low),
            "maximum": float(high + 1),
        }
        compiled = grammar(llm, schema)
        for value in [low, high + 1, *(number() for _ in range(12))]:
            for answer in {f"{value + 0:f}", f"{float(value):.8e}" if value else "0"}:
                inside = (low < value if exclusive else low <= value) and value <= high + 1
                assert accepts(llm, compiled, answer) == inside, (schema, answer)


def test_every_escape_stands_for_its_character(llm):
    for schema in (text(), text(pattern="^Kraków/😀$"), {"const": "Kraków/😀"}, text(maxLength=8)):
        assert accepts(llm, grammar(llm, schema), r'"Krak\u00F3w\/\ud83d\ude00"')
        assert not accepts(llm, grammar(llm, schema), r'"Krak\u00F3w\/\ud83d"')


def test_no_key_is_written_twice_or_in_disguise(llm):
    compiled = grammar(llm, record({"a": {"type": "null"}}, additionalProperties=True))
    assert accepts(llm, compiled, '{"b": 1, "a": null}')
    assert not accepts(llm, compiled, '{"a": null, "a": null}')
    assert not accepts(llm, compiled, r'{"\u0061": 1}')


def test_more_required_keys_than_flags(llm):
    compiled, keys = grammar(llm, record(WIDE, WIDE)), list(WIDE)
    assert accepts(llm, compiled, json.dumps(dict.fromkeys(keys[50:] + keys[49::-1], True)))
    assert not accepts(llm, compiled, json.dumps(dict.fromkeys(keys[:-1], True)))
    assert not accepts(llm, compiled, json.dumps(dict.fromkeys(keys[1:], True)))


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_object", "schema": {"const": "yes"}},
        {"type": "json_schema", "schema": {"const": "yes"}},
        {"type": "json_schema", "name": "answer", "strict": True, "schema": {"const": "yes"}},
        {"type": "json_schema", "json_schema": {"const": "yes"}},
    ],
)
def test_other_engines_spellings_of_a_schema_are_enforced(llm, response_format):
    assert json.loads(llm.generate(CHAT, SamplingParams(response_format=response_format)).text) == "yes"


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("format", text(format="path")),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("pattern", text(pattern=r"^(a)\1$")),
        ("not", {"not": {"const": 1}}),
        ("type", {"type": "str"}),
        (r"\$ref", {"$ref": "#/missing"}),
        ("oneOf", {"oneOf": [{"type": "number"}, {"type": "integer"}]}),
    ],
)
def test_what_cannot_be_enforced_is_named_and_fails_only_a_strict_tool(llm, keyword, schema):
    def generate(**strict):
        return llm.generate(
            CHAT, SamplingParams(max_tokens=1, tools=[*TOOLS, tool("odd", record({"a": schema}), **strict)])
        )

    with pytest.warns(UserWarning, match=f"tool odd .*{keyword}"):
        generate()
    with pytest.raises(DrafttreeError, match=f"tool odd has {keyword}"):
        generate(strict=True)


def test_a_tool_that_nothing_fits_does_not_block_the_others(llm):
    with pytest.warns(UserWarning, match="tool odd cannot be enforced"):
        llm.generate(CHAT, SamplingParams(max_tokens=1, tools=[*TOOLS, tool("odd", record({"a": False}, "a"))]))


@pytest.mark.parametrize("name", ["tagged union", "recursion", "bounds", "zod", "oneOf beside properties"])
def test_these_are_enforced_in_full(llm, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tools = [tool("f", CASES[name][0], strict=True)]
        assert llm.generate(CHAT, SamplingParams(seed=0, max_tokens=1, tools=tools)).finish_reason == "length"


def test_tools_in_the_forms_of_other_apis(llm):
    flat = {"type": "function", "name": "a", "parameters": record({})}
    tools = [flat, {"name": "b", "input_schema": record({})}]
    for choice, name in [({"type": "function", "name": "a"}, "a"), ({"type": "tool", "name": "b"}, "b")]:
        (call,) = llm.generate(CHAT, SamplingParams(tools=tools, tool_choice=choice)).tool_calls
        assert (call.name, call.arguments) == (name, "{}")
    assert llm.generate(CHAT, SamplingParams(tools=[flat], tool_choice="any", parallel_tool_calls=False)).tool_calls


@pytest.mark.parametrize("schema", [None, {"type": "object"}])
@pytest.mark.parametrize(
    ("answer", "calls"),
    [
        ('{"answer": 42}', 0),
        ('{"name": "Ada", "born": 1815}', 0),
        ('{"name": "order.undo"}', 0),
        ('{"name": "order.undo", "parameters": {}}', 1),
        ('{"type": "function", "name": "order.undo", "parameters": {}}', 1),
        ('{\n  "name":"order.undo",\n  "parameters": {}\n}', 1),
    ],
)
def test_llama_chooses_between_a_call_and_its_own_json(family, monkeypatch, answer, calls, schema):  # noqa: F811
    params = SamplingParams(temperature=0, tools=TOOLS, response_format=schema, max_tokens=100)
    result = dictate(family("llama"), answer, params, lambda tokens: scripted("oracle", tokens), monkeypatch)
    assert (result.text, len(result.tool_calls), result.content) == (answer, calls, "" if calls else answer)


def test_hundreds_of_tools_fit_the_limits(llm):
    tools = [tool(f"tool{n}", record({f"p{n}_{k}": text(maxLength=k + 1) for k in range(25)})) for n in range(200)]
    compiled = llm._runtime.intake._grammars.compile(SamplingParams(tools=tools)._structure(), AnswerForm(QWEN))
    assert accepts(llm, compiled, '<tool_call>\n{"name": "tool199", "arguments": {"p199_3": "é"}}\n</tool_call>')


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "object", "required": [str(n) for n in range(150_000)]}, "too large"),
        ({"oneOf": [{"enum": list(range(n, n + 60_000))} for n in (0, 1)]}, "100000 values"),
        (text(pattern="(a|b)*" * 10_000), "pattern"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(60)]}, "10000 alternatives"),
        ({"enum": ["a" * 50 + "!"], "pattern": "^(a+)+$"}, "its grammar takes over"),
    ],
)
def test_costly_schemas_are_refused_and_the_next_one_works(llm, schema, words):
    with pytest.raises(DrafttreeError, match=words):
        llm.generate(CHAT, SamplingParams(response_format=schema))
    assert llm.generate(CHAT, SamplingParams(response_format={"const": words})).text == json.dumps(words)
