"""Each form of call: what it renders passes its grammar and parses back, and what is invalid does not pass."""

import dataclasses
import functools
import json
import pickle
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from drafttree import DrafttreeError, SamplingParams
from drafttree.events import CallArguments, CallEnd, CallStart, Reasoning, Text
from drafttree.text.answer_grammar import write_grammar
from drafttree.text.forms.base import AnswerForm
from drafttree.text.forms.gemma import GEMMA
from drafttree.text.forms.harmony import HARMONY
from drafttree.text.forms.json_calls import LLAMA, MISTRAL, MISTRAL_LIST, QWEN
from drafttree.text.forms.python_calls import PYTHON
from drafttree.text.forms.reasoning import THINK
from drafttree.text.forms.tagged import GLM, XML
from drafttree.text.output_parser import OutputParser
from drafttree.text.schema.lark import parser_limits
from drafttree.text.tokenizer import BYTE_LEVEL

FORMS = {
    "qwen": QWEN,
    "llama": LLAMA,
    "mistral list": MISTRAL_LIST,
    "mistral": dataclasses.replace(MISTRAL, has_ids=True),
    "xml": XML,
    "glm": GLM,
    "gemma": GEMMA,
    "python": PYTHON,
    "harmony": HARMONY,
}
NOT_JSON = ["xml", "glm", "gemma", "python"]


def record(properties, *required, **more):
    return {"type": "object", "properties": properties, "required": list(required), **more}


PARAMETERS = record(
    {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[a-z'\"]+$", "maxLength": 4},
        "day": {"type": "string", "format": "date"},
        "unit": {"enum": ["°C", "a b", None]},
        "n": {"type": "integer", "minimum": 1, "maximum": 50},
        "on": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "size": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "number", "minimum": 0}]},
        "paths": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]},
        "tree": {"$ref": "#/$defs/tree"},
        "any": {},
    },
    "text",
    **{"$defs": {"tree": record({"x:y": {"type": "number"}, "more": {"items": {"$ref": "#/$defs/tree"}}})}},
)
TOOLS = [
    {"name": "f", "input_schema": PARAMETERS},
    {"name": "f.g", "input_schema": record({})},
    {"name": "open", "input_schema": {"type": "object", "additionalProperties": {"type": "integer"}}},
]
VALID = [
    {"text": ""},
    {"text": " a \"b\" 'c' \\n \\ <p> </p>\n\té😀\n", "code": "a'\"", "day": "2024-02-29", "unit": "°C"},
    {"n": 50, "on": False, "unit": None, "text": "5", "note": None, "size": 2.5e-07, "paths": ["a", "]"]},
    {"text": "null", "note": "None of it", "size": "2x", "paths": "a", "any": "[INFO] {x}"},
    {"text": "{}", "tree": {"x:y": -1.5, "more": [{}, {"more": []}]}, "any": {"a": [True, None, "}"], "b": {}}},
    {"text": "[", "any": 7, "note": ""},
]
INVALID = [
    {"n": 1},
    *({"text": "a", key: value} for key, value in [("code", "abcde"), ("code", "A"), ("day", "2024-02-30")]),
    *({"text": "a", key: value} for key, value in [("unit", "K"), ("n", 51), ("n", 1.5), ("on", 1), ("other", 1)]),
    *({"text": "a", key: value} for key, value in [("size", -1), ("size", "long"), ("paths", [1])]),
    {"text": "a", "tree": {"x:y": "1"}},
]


class Harness:
    """A form's grammar and parser, over a vocabulary of bytes. Its markers may be special tokens."""

    def __init__(self, form, special, **fields):
        markers = [*form.calls.markers, *THINK.markers] if special else []
        self.core = tokenizers.Tokenizer(tokenizers.models.BPE(dict(BYTE_LEVEL), []))
        self.core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.core.decoder = tokenizers.decoders.ByteLevel()
        self.core.add_special_tokens(["</s>", *markers])
        self.form, self.end = form, self.core.token_to_id("</s>")
        structure = SamplingParams(**{"tools": TOOLS, **fields})._structure()
        ids = {marker: self.core.token_to_id(marker) for marker in markers}
        source, self.warnings, self.types = write_grammar(tuple(structure), pickle.dumps(form), ids)
        vocabulary = LLTokenizer(self.core.to_str(), self.core.get_vocab_size(), [self.end])
        self.matcher = LLMatcher(vocabulary, source, log_level=0, limits=parser_limits())

    def accepts(self, text):
        matcher = self.matcher.deep_copy()
        for token in self.core.encode(text).ids:
            matcher.compute_ff_bytes()  # As the engine does.
            matcher.consume_token(token)
        return not matcher.is_error() and matcher.is_accepting()

    def parse(self, text):
        return parsed(self.form, self.types, text)

    def calls(self, text):
        return [(call.name, json.loads(call.arguments)) for call in self.parse(text)[0].calls]


@functools.cache
def harness(name, special=True):
    return Harness(AnswerForm(FORMS[name], THINK, "may"), special)


def joined(events):
    """Events as they are at any chunk size."""
    parts = []
    for event in events:
        if parts and type(parts[-1]) is type(event) and hasattr(event, "text"):
            event = dataclasses.replace(event, text=parts.pop().text + event.text)
        parts.append(event)
    return parts


def parsed(form, tools, text, sizes=(1, 2, 7, 10**9)):
    """The parser and its events, which must be the same at each chunk size."""
    outcomes = []
    for size in sizes:
        parser = OutputParser(form, tools)
        starts = range(0, len(text) or 1, size)
        events = joined(event for at in starts for event in parser.add(text[at : at + size], at + size >= len(text)))
        outcomes.append((events, parser.reasoning, parser.content, parser.calls))
    assert all(outcome == outcomes[0] for outcome in outcomes), text
    return parser, events


@pytest.mark.parametrize(
    ("name", "special"), [*((name, True) for name in FORMS), *((name, False) for name in [*NOT_JSON, "harmony"])]
)
def test_valid_calls_pass_and_parse_back_and_invalid_ones_do_not_pass(name, special):
    checked, form = harness(name, special), FORMS[name]
    turns = [[("f", arguments)] for arguments in VALID] + [[("f.g", {})], [("open", {"a": 1, "b_2": 2})]]
    if form.is_parallel:
        turns.append([("f.g", {}), ("f", VALID[2]), ("f.g", {})])
    for calls in turns:
        text = form.write(calls)
        assert checked.accepts(text), text
        assert checked.calls(text) == calls and not checked.parse(text)[0].content
    for call in [*(("f", arguments) for arguments in INVALID), ("f.g", {"a": 1}), ("open", {"a": "b"})]:
        assert not checked.accepts(form.write([call])), call
    assert not checked.warnings


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.opener])
@pytest.mark.parametrize("ending", ["\n", "\n\n"])
def test_an_answer_may_end_in_line_breaks_after_its_calls(name, ending):
    text = FORMS[name].write([("f.g", {})]) + ending
    assert harness(name).accepts(text)
    assert (harness(name).calls(text), harness(name).parse(text)[0].content) == ([("f.g", {})], "")


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("xml", "\n<function=f>\n<parameter=text>\na\n</parameter>\n</function>\n", {"text": "a"}),
        ("xml", "\n<function=f>\n<parameter=text>\n</parameter>\n</function>\n", {"text": ""}),
        (
            "xml",
            "\n<function=f>\n<parameter=on>\nTrue\n</parameter>\n<parameter=text>\n <b></b>\n\n</parameter>"
            "\n</function>\n",
            {"on": True, "text": " <b></b>\n"},
        ),
        ("glm", "f<arg_key>text</arg_key><arg_value>a</arg_value>", {"text": "a"}),
        ("glm", "f\n<arg_key>text</arg_key>\n<arg_value>\n1</arg_value>\n", {"text": "\n1"}),
        (
            "gemma",
            'call:f{note:None,text:<|"|>a\\n<|"|>, any: {k:[1]}}',
            {"note": None, "text": "a\\n", "any": {"k": [1]}},
        ),
        ("python", r"[f(text='it\'s \d\x41\u00e9', on=True)]", {"text": "it's \\dAé", "on": True}),
        ("python", "[f(text='a\n\"b\"', any={'k': [None, false]})]", {"text": 'a\n"b"', "any": {"k": [None, False]}}),
        ("mistral", 'f[CALL_ID]a1B2c3D4e[ARGS]{"text": "a"}', {"text": "a"}),
        ("mistral list", '[{"name": "f", "arguments": {"text": "a"}, "id": "a1B2c3D4e"}]', {"text": "a"}),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"text":"a"}', {"text": "a"}),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text":"a"}', {"text": "a"}),
    ],
)
def test_calls_as_models_write_them(name, text, arguments):
    text = FORMS[name].opener + text + FORMS[name].closer
    assert harness(name).accepts(text)
    assert harness(name).calls(text) == [("f", arguments)]


@pytest.mark.parametrize("name", NOT_JSON)
def test_whatever_the_grammar_allows_fits_the_schema(name):
    """A random walk, which is drawn to the characters that end things."""
    checked, rng = Harness(AnswerForm(FORMS[name]), True, tool_choice="f"), random.Random(0)
    hints = [
        checked.core.encode(hint).ids for hint in ["\n</parameter>", "</arg_value>", '<|"|>', "null", *"\"'[]{}),:1"]
    ]
    for _ in range(12):
        matcher, tokens = checked.matcher.deep_copy(), []
        while not matcher.is_accepting():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            step = rng.choice(hints)
            if matcher.validate_tokens(step) < len(step):
                step = [int(rng.choice(np.flatnonzero(mask)))]
            assert matcher.consume_tokens(step), checked.core.decode(tokens, skip_special_tokens=False)
            tokens += step
        ((_, arguments),) = checked.calls(checked.core.decode(tokens, skip_special_tokens=False))
        jsonschema.validate(arguments, PARAMETERS)


@pytest.mark.parametrize(
    ("format", "valid", "invalid"),
    [
        ("date-time", "2024-01-31T23:59:00.5+01:00", "2024-01-31 23:59"),
        ("time", "08:00:00Z", "24:00:00Z"),
        ("duration", "P1DT2H", "P"),
        ("email", "a.b+c@example.org", "a@"),
        ("hostname", "a-b.example", "-a"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2.3.4.5", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://example.org/a%20b?c=d#e", "a b"),
    ],
)
def test_formats_are_enforced_outside_json(format, valid, invalid):
    tools = [{"name": "f", "input_schema": record({"a": {"type": "string", "format": format}})}]
    checked = Harness(AnswerForm(XML), True, tools=tools)
    assert [checked.accepts(XML.write([("f", {"a": text})])) for text in (valid, invalid)] == [True, False]


def test_a_key_that_the_form_cannot_hold_is_named():
    tool = {"type": "function", "name": "f", "parameters": record({"a=b": {}})}
    assert "key 'a=b'" in Harness(AnswerForm(PYTHON), True, tools=[tool]).warnings[0]
    with pytest.raises(DrafttreeError, match="key 'a=b'"):
        Harness(AnswerForm(PYTHON), True, tools=[{**tool, "strict": True}])


@pytest.mark.parametrize("name", FORMS)
def test_arguments_stream_and_a_cut_call_has_no_end(name):
    whole = FORMS[name].write([("f", {"text": "one two three"})])
    text = whole[: whole.index(" three")]
    parser = OutputParser(harness(name).form, harness(name).types)
    start, arguments = parser.add(text, final=False)
    assert (start.name, arguments) == ("f", CallArguments(0, '{"text": "one two'))
    assert (parser.add("", final=True), parser.calls, parser.content) == ([], [], text)
    assert harness(name).parse(whole)[1] == [start, CallArguments(0, '{"text": "one two three"}'), CallEnd(0)]


@pytest.mark.parametrize("name", FORMS)
def test_damaged_answers_part_alike_however_they_arrive(name):
    checked, rng, found = harness(name), random.Random(0), set()
    good = "<think>Hm</think> " * (name != "harmony") + FORMS[name].write([("f", VALID[4])])
    for _ in range(60):
        start = rng.randrange(len(good))
        text = good[:start] + rng.choice(["", *'"\\{]: \n', "[" * 2000]) + good[start + rng.choice([0, 1, 9, 999]) :]
        parser, events = parsed(checked.form, checked.types, text, (rng.randint(1, 9), 10**9))
        assert all(isinstance(json.loads(call.arguments), dict) for call in parser.calls)
        assert len(parser.calls) == events.count(CallEnd(0))
        found.add(len(parser.calls))
    assert found == {0, 1}


CALL = QWEN.write([("f", '{"x": "}\\n</tool_call>"}')])


@pytest.mark.parametrize(
    ("thinking", "form", "text", "parts"),
    [
        ("may", None, " <think> a <b </think>\n\n c <think> ", ("a <b", "c <think> ", 0)),
        ("may", None, " <thin", ("", " <thin", 0)),
        ("has begun", None, "a </thi", ("a </thi", "", 0)),
        ("no", QWEN, "a <tool_call> b ", ("", "a <tool_call> b ", 0)),
        ("no", QWEN, f"a \n{CALL}\n{CALL}", ("", "a", 2)),
        ("no", QWEN, f"a {CALL}\n{CALL[:45]}", ("", f"a\n{CALL[:45]}", 1)),
        ("no", dataclasses.replace(MISTRAL_LIST, lead=" "), MISTRAL_LIST.write([("f", "{}")]), ("", "", 1)),
        ("no", LLAMA, '{"name": "Ada", "parameters": {}}', ("", '{"name": "Ada", "parameters": {}}', 0)),
        ("has begun", LLAMA, 'a</think> {"name": "f", "parameters": {}}', ("a", "", 1)),
        ("no", HARMONY, "No header.", ("", "No header.", 0)),
        ("no", HARMONY, "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", ("a", "", 0)),
    ],
)
def test_the_parts_are_the_same_at_every_chunk_size(thinking, form, text, parts):
    tools = {"f": {}} if form else {}
    parser, _ = parsed(AnswerForm(form or QWEN, THINK, thinking), tools, text, range(1, len(text) + 1))
    assert (parser.reasoning, parser.content, len(parser.calls)) == parts


def test_harmony_has_its_messages_in_order():
    headers = ["analysis", "commentary", "analysis", "commentary to=functions.f.g"]
    messages = (f"<|channel|>{h}<|message|>{body}" for h, body in zip(headers, ["a", "b", "c", "{}"], strict=True))
    text = "<|end|><|start|>assistant".join(messages)
    parser, events = harness("harmony").parse(text)
    call = [CallStart(0, parser.calls[0].id, "f.g"), CallArguments(0, "{}"), CallEnd(0)]
    assert harness("harmony").accepts(text) and events == [Reasoning("a"), Text("b"), Reasoning("\n\nc"), *call]
    document = Harness(AnswerForm(HARMONY), True, tools=None, response_format={"type": "boolean"})
    start = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"
    assert [document.accepts(start + answer) for answer in ("true", "yes")] == [True, False]


@pytest.mark.parametrize("name", FORMS)
def test_a_long_call_is_not_read_again_with_each_piece(name):
    parser = OutputParser(harness(name).form, harness(name).types)
    held = 0
    for character in FORMS[name].write([("f", {"text": "a \n" * 200 + " " * 200})]):
        parser.add(character, final=False)
        held = max(held, len(parser._out.reader._text))
    assert len(parser.calls) == 1 and held < 30
