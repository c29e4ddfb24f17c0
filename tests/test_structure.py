"""Schemas, tool calls and reasoning. A random model knows none of them, so whatever is valid is the grammar's doing."""

import dataclasses
import functools
import json

import jsonschema
import pytest
from scripted import COUPLED, KINDS, SAMPLED, run_scripted, scripted
from tiny import END, TEMPLATE, outcome, pages_in_use

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation

PLAIN = Speculation("plain")
CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 3},
        "kind": {"enum": ["crème", "plain", None]},
    },
    "required": ["name", "sizes", "kind"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 1, "maximum": 500}},
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "order.undo"}},
]
THINKING = ("<think>", "</think>")

# What tells a family's template apart, its special tokens, and calls as its models write them.
FAMILIES = {
    "no tools": ("", (), 'So:\n<tool_call>\n{"name": "order.undo", "arguments": {}}\n</tool_call>'),
    "qwen": (
        "tools <tool_call> arguments </think>",
        ("<tool_call>", "</tool_call>", *THINKING),
        '<think>\nHm.\n</think>\n\nSo:\n<tool_call>\n{"name": "order.undo", "arguments": {}}\n</tool_call>\n'
        '<tool_call>\n{"name": "order.undo", "arguments": {}}\n</tool_call>',
    ),
    "llama": (
        'tools <|start_header_id|> "parameters"',
        ("<|python_tag|>",),
        '<|python_tag|>{"name": "order.undo", "parameters": {}}',
    ),
    "mistral list": (
        "tools [TOOL_CALLS] [",
        ("[TOOL_CALLS]",),
        '[TOOL_CALLS] [{"name": "order.undo", "arguments": {}}, {"name": "order.undo", "arguments": {}}]',
    ),
    "mistral": (
        "tools [TOOL_CALLS] [ARGS]",
        ("[TOOL_CALLS]", "[ARGS]"),
        "So:[TOOL_CALLS]order.undo[ARGS]{}[TOOL_CALLS]order.undo[ARGS]{}",
    ),
}


@pytest.fixture(scope="module")
def family(checkpoint):
    @functools.cache
    def load(name):
        signs, markers, _ = FAMILIES[name]
        options = {"template": f"{{# {signs} #}}{TEMPLATE}", "markers": markers, "vocab_size": 270}
        return LLM(checkpoint(**options, max_position_embeddings=2048), None, threads=1)

    return load


def dictate(llm, text, params, method, monkeypatch):
    """Makes the model want to say `text`, which the grammar may or may not allow."""
    answer, linear = [*llm.encode(text), END], llm._runtime.ops.rank

    def rank(self, row, path, count, score_temperature=0.0):
        rule = self.rule(path)._replace(biased=answer[self.generated + len(path) :][:1], biases=[1e4])
        return linear(row, rule if rule.biased else self.rule(path), 0, count, score_temperature)

    monkeypatch.setattr("drafttree.sampling.sampler.Sampler.rank", rank)
    return run_scripted(llm, CHAT, params, method(answer))[0]


@pytest.mark.parametrize("seed", range(6))
def test_output_fits_the_schema_and_equals_plain(llm, seed):
    params = SamplingParams(seed=seed, temperature=seed % 3 * 0.6, top_p=0.9, logprobs=1, response_format=SCHEMA)
    plain = llm.generate(CHAT, params, PLAIN)
    jsonschema.validate(json.loads(plain.text), SCHEMA)
    assert plain.finish_reason == "stop"
    for kind in KINDS:
        result, pieces = run_scripted(llm, CHAT, params, scripted(kind, plain.token_ids, depth=3 + seed))
        assert (outcome(result), "".join(pieces)) == (outcome(plain), plain.text)
    for name in COUPLED + SAMPLED:
        result = llm.generate(CHAT, params, Speculation(name))
        jsonschema.validate(json.loads(result.text), SCHEMA)
        assert outcome(result) == outcome(plain) or (name in SAMPLED and params.temperature)
    assert pages_in_use(llm) == 0


def test_torch_applies_the_same_masks(llm, pair):
    params = SamplingParams(seed=1, response_format=SCHEMA)
    assert pair(backend="torch", device="cpu").generate(CHAT, params).text == llm.generate(CHAT, params).text


@pytest.mark.parametrize("method", ["lookup", "tree", "chain"])
def test_forced_tokens_are_drafts_that_need_no_drafter(llm, method):
    text = "all of these words are forced"
    result = llm.generate(CHAT, SamplingParams(response_format={"const": text}), Speculation(method, 8, 8))
    assert json.loads(result.text) == text
    assert (result.stats.decode_passes, result.stats.draft_passes <= 1) == (4, True)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_calls_are_read_at_every_offset_of_an_accepted_run(family, name, monkeypatch):
    llm, text = family(name), FAMILIES[name][2]
    params = SamplingParams(temperature=0, seed=0, tools=TOOLS, max_tokens=300)
    results = [
        dictate(llm, text, params, functools.partial(scripted, "oracle", depth=n), monkeypatch) for n in range(9)
    ]
    assert all(outcome(result) == outcome(results[0]) for result in results)
    result = results[0]
    assert result.token_ids == [*llm.encode(text), END]
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("order.undo", "{}")] * text.count("undo")
    assert len({call.id for call in result.tool_calls}) == len(result.tool_calls)
    assert (result.reasoning, result.content) == ("Hm." * ("Hm." in text), "So:" * ("So:" in text))
    assert llm.encode([*CHAT, result.message, {"role": "tool", "content": "Done"}], tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_goes_wrong_is_put_right(family, name, monkeypatch):
    text = FAMILIES[name][2].replace("{}", "[1").replace("order.undo", "order.redo")
    params = SamplingParams(temperature=0, tools=TOOLS, parallel_tool_calls=False, max_tokens=300)
    result = dictate(family(name), text, params, functools.partial(scripted, "oracle"), monkeypatch)
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("order.undo", "{}")]


@pytest.mark.parametrize("name", FAMILIES)
def test_tool_choice(family, name):
    llm = family(name)
    quick = dict.fromkeys(llm.encode("<think></think>"), 5.0) if name == "qwen" else None
    for seed, choice in enumerate(["required", "order", {"type": "function", "function": {"name": "order"}}]):
        params = SamplingParams(seed=seed, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, logit_bias=quick)
        result = llm.generate(CHAT, params)
        (call,) = result.tool_calls
        assert call.name == "order" or choice == "required"
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "order" else {"const": {}})
        assert outcome(result) == outcome(llm.generate(CHAT, params, PLAIN))
    none = SamplingParams(seed=0, max_tokens=20, tools=TOOLS, tool_choice="none")
    assert outcome(llm.generate(CHAT, none)) == outcome(llm.generate(CHAT, SamplingParams(seed=0, max_tokens=20)))


def test_a_schema_applies_after_the_reasoning(family, monkeypatch):
    params = SamplingParams(temperature=0, response_format={"type": "boolean"})
    oracle = functools.partial(scripted, "oracle")
    result = dictate(family("qwen"), "<think>Why {not</think>\n\ntrue", params, oracle, monkeypatch)
    assert (result.reasoning, result.content) == ("Why {not", "true")


@pytest.mark.parametrize(("opening", "marker"), [("So:", "<tool_call>"), ("<think>Hm", "</think>")])
def test_a_marker_cannot_be_spelled_in_ordinary_tokens(family, opening, marker):
    llm = family("qwen")
    grammar = llm._runtime.intake.request(CHAT, SamplingParams(tools=TOOLS), None, None).sampler.constraint
    path = llm.encode(opening) + llm.encode(marker[:-1])
    assert [grammar.allows(path, token) for token in llm.encode("!>")] == [True, False]


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    link = {number: {"$ref": f"#/$defs/{number // 400}/$defs/{number}"} for number in range(2400)}
    arrays = {number: {"type": "array", "items": link.get(number + 1, {})} for number in link}
    groups = {str(g): {"$defs": {str(n): arrays[n] for n in link if n // 400 == g}} for g in range(6)}
    params = SamplingParams(max_tokens=3, response_format={**link[0], "$defs": groups})
    assert llm.generate(CHAT, params).text.startswith("[")


def test_a_call_that_is_cut_short_stays_as_content(family):
    params = SamplingParams(seed=0, tools=TOOLS, tool_choice="order", max_tokens=30)
    result = family("no tools").generate(CHAT, params)
    assert (result.finish_reason, result.tool_calls, result.content) == ("length", [], result.text)


def test_a_template_without_tools_has_them_described(llm, checkpoint):
    call = {"id": "call_1", "type": "function", "function": {"name": "order.undo", "arguments": "{}"}}
    chat = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Done"},
    ]
    text = llm._runtime.tokenizer.decode(llm.encode(chat, tools=TOOLS[1:]))
    assert text.startswith('system: Be\nbrief.\n\nYou can call these functions:\n{"name": "order.undo"}')
    assert 'assistant: <tool_call>\n{"name": "order.undo", "arguments": {}}\n</tool_call>user: <tool_response>' in text
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE
    own = LLM(checkpoint(template=strict), None)
    assert own._runtime.tokenizer.decode(own.encode(CHAT, tools=TOOLS[1:])).startswith("user: You can call")


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": "json"}, "give a JSON object"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": {"type": "banana"}}, "banana"),
        ({"response_format": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"response_format": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"response_format": {"$ref": "#/$defs/missing"}}, "cannot be enforced"),
        ({"response_format": {"const": {1, 2}}}, "not JSON"),
        ({"response_format": nested(33)}, "deeper than 32"),
        ({"response_format": {"properties": {str(key): {} for key in range(501)}}}, "500 keys"),
        ({"response_format": {"anyOf": [{}] * 5000}}, "5000 objects"),
        ({"response_format": {"const": "ab " * 2000}}, "4096 bytes in a row"),
        ({"response_format": SCHEMA, "ignore_eos": True}, "leave out ignore_eos"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": [{"name": "order"}]}, r"tools\[0\]"),
        ({"tools": TOOLS, "tool_choice": "pay"}, "'pay'"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_mistakes_are_named(llm, fields, words):
    with pytest.raises(DrafttreeError, match=words):
        llm.generate(CHAT, SamplingParams(**fields))


def test_the_command_line_takes_schemas_and_tools(run, llm, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    text, _ = run("generate", "Hi", "--seed", "1", "--response-format", tmp_path / "schema.json")
    assert text == llm.generate(CHAT, SamplingParams(seed=1, response_format=SCHEMA)).text + "\n"
    text, _ = run("generate", "Hi", "--tools", json.dumps(TOOLS[1:]), "--tool-choice", "order.undo", "--json")
    assert json.loads(text)["tool_calls"][0]["name"] == "order.undo"
    with pytest.raises(DrafttreeError, match="Tools need a chat"):
        llm.generate("Hi", dataclasses.replace(SamplingParams(), tools=TOOLS))
