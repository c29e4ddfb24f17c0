"""What is read from a checkpoint's templates, and how a chat's earlier turns and a prefill reach its prompt."""

import dataclasses
import functools
import json

import pytest
from scripted import scripted
from test_structure import CHAT, TOOLS, dictate
from tiny import TEMPLATE, edited_copy
from transformers.utils.chat_parsing import parse_response

from drafttree import LLM, CallArguments, CallEnd, CallStart, DrafttreeError, SamplingParams, Speculation
from drafttree.text.forms.detection import LISTS, find_forms
from drafttree.text.forms.gemma import GEMMA
from drafttree.text.forms.harmony import HARMONY
from drafttree.text.forms.json_calls import LLAMA, MISTRAL, MISTRAL_LIST, QWEN
from drafttree.text.forms.python_calls import PYTHON
from drafttree.text.forms.reasoning import REASONING_FORMS
from drafttree.text.forms.tagged import GLM, XML
from drafttree.text.template import ChatTemplate

ORACLE = functools.partial(scripted, "oracle")
CONTINUE = {"continue_final_message": True}
LOOP = [
    *CHAT,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": city, "function": {"name": "order", "arguments": {"name": city}}} for city in "AB"],
    },
    {"role": "tool", "tool_call_id": "B", "content": "Second"},
    {"role": "tool", "tool_call_id": "A", "content": "First"},
]


@pytest.mark.parametrize(
    ("signs", "form"),
    [
        ("<tool_call> arguments", QWEN),
        ("<tool_call> arguments <function= <parameter=", XML),
        ("<tool_call> arguments <arg_key>", GLM),
        ("<tool_call> arguments <invoke", None),
        ("<seed:tool_call> arguments <function= <parameter=", None),
        ('<|tool_call> <|"|>', GEMMA),
        ("<|tool_call_start|>", PYTHON),
        ("[TOOL_CALLS] [ARGS]", MISTRAL),
        ("[TOOL_CALLS]", MISTRAL_LIST),
        ('<TOOLCALL>[ "arguments"', LISTS[0]),
        ('<|start_header_id|> "parameters"', LLAMA),
        ("<|start|> <|channel|> <|message|>", HARMONY),
        ("", None),
    ],
)
def test_no_form_is_taken_for_another(signs, form):
    assert find_forms(f"tools {signs}")[0] == form


@pytest.mark.parametrize("form", REASONING_FORMS, ids=lambda form: form.opener)
def test_reasoning_between_control_tokens_is_not_glued_to_the_answer(checkpoint, monkeypatch, form):
    folder = checkpoint(markers=tuple(mark for known in REASONING_FORMS for mark in known.markers), vocab_size=270)
    llm = LLM(folder, None, chat_template=f"{{# {form.closer} #}}{TEMPLATE}")
    result = dictate(llm, form.write("Five? No.") + "Four.", SamplingParams(temperature=0), ORACLE, monkeypatch)
    assert (result.reasoning, result.content) == ("Five? No.", "Four.")
    assert llm.encode([*CHAT, result.message])[:-1].count(llm.encode(form.closer)[-1]) == 1


def declared(calls):
    thinking = {"open": "<muse>", "close": "</muse>"}
    return {"start_anchor": "assistant:", "fields": {"thinking": thinking, "tool_calls": calls, "content": {}}}


WHOLE = {"transform": {"type": "function", "function": "{content}"}, "repeats": True}
NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}, "repeats": True}
DECLARED = {
    QWEN: {"open_pattern": r"\s*<act>", "close": "</act>", "content": "json", **WHOLE},
    XML: {
        "open_pattern": r"<act>\s*<function=(?P<name>\w+)>",
        "close_pattern": r"</function>\s*</act>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
        **NAMED,
    },
    GLM: {
        "open_pattern": r"<act>(?P<name>\w+)",
        "close": "</act>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>\w+)</arg_key><arg_value>(?P<value>.*?)</arg_value>"},
        **NAMED,
    },
    GEMMA: {
        "open_pattern": r"<act>call:(?P<name>\w+)",
        "close": "</act>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        **NAMED,
    },
}


@pytest.mark.parametrize("form", DECLARED, ids=lambda form: type(form).__name__)
def test_a_response_template_is_read_as_transformers_reads_it(checkpoint, tmp_path, monkeypatch, form):
    template = declared(DECLARED[form])
    llm = LLM(edited_copy(checkpoint(), tmp_path / "model", "tokenizer_config.json", response_template=template), None)
    own = dataclasses.replace(form, opener="<act>", closer="</act>")
    text = "<muse>Hm.</muse>So:" + own.write([("say", {"text": "a b"})])
    tools = [{"name": "say", "input_schema": {"properties": {"text": {"type": "string"}}}}]
    result = dictate(llm, text, SamplingParams(temperature=0, tools=tools), ORACLE, monkeypatch)
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in result.tool_calls]
    theirs = parse_response(result.text, template, prefix="assistant:")
    assert (result.text, len(calls)) == (text, 1)
    assert calls == [call["function"] for call in theirs["tool_calls"]]
    assert (result.reasoning, result.content) == (theirs["thinking"], theirs["content"])
    assert "<act>" in llm._runtime.tokenizer.decode(llm.encode(CHAT, tools=tools))


@pytest.mark.parametrize(
    "template",
    [
        7,
        {"fields": []},
        {"fields": {"tool_calls": {"open": [7]}}},
        {"fields": {"tool_calls": DECLARED[XML] | {"content": 1}}},
    ],
)
def test_a_response_template_that_is_not_understood_leaves_it_to_the_chat_template(template):
    assert find_forms("tools [TOOL_CALLS] [ARGS]", template) == (MISTRAL, None)


@pytest.mark.parametrize("signs", ["", "tools <tool_call> arguments", "tools tool_calls <tool_call> arguments"])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_calls_and_reasoning_survive_a_template_that_forgets_them(signs, tools):
    text = ChatTemplate(f"{{# {signs} </think> #}}{TEMPLATE}", {}).render(LOOP, {}, tools)
    calls = QWEN.write([("order", {"name": city}) for city in "AB"])
    assert f"assistant: <think>\nHm.\n</think>\n\nWait.\n{calls}" in text
    assert "First" in text and "Second" in text


def test_a_form_of_one_call_gets_a_turn_for_each_with_its_own_result():
    source = (
        "{# <|start|> <|channel|> <|message|> tools #}{% for message in messages[1:] %}"
        "({{ message.thinking }}|{{ message.content }}|"
        "{{ message.tool_calls[0].function.arguments.values() | first if message.tool_calls }}){% endfor %}"
    )
    assert ChatTemplate(source, {}).render(LOOP, {}, TOOLS) == "(Hm.\n\nWait.||A)(|First|)(||B)(|Second|)"


def test_a_template_may_take_the_tools_as_smollm3_names_them():
    source = "{# <tool_call> arguments #}{{ xml_tools | map(attribute='function.name') | join(' ') }}"
    assert ChatTemplate(source, {}).render(CHAT, {}, TOOLS) == "order order.undo"


@pytest.mark.parametrize(
    ("final", "ending"),
    [
        ({"content": "1, 2, "}, "assistant: 1, 2, "),
        ({"content": ""}, "assistant:"),
        ({"content": None, "reasoning_content": "Hm"}, "assistant:<think>\nHm"),
        ({"content": "So", "reasoning_content": "Hm"}, "assistant:<think>\nHm\n</think>\n\nSo"),
    ],
)
def test_a_continued_message_ends_the_prompt(final, ending):
    template = ChatTemplate("{# </think> #}" + TEMPLATE.replace("m.content", "m.content | trim"), {"eos_token": "."})
    assert template.render([*CHAT, {"role": "assistant", **final}], CONTINUE) == f"user: Hi.{ending}"


def test_a_grammar_goes_on_from_a_continued_message(llm):
    def after(text):
        chat = [*CHAT, {"role": "assistant", "content": text}]
        return llm.generate(chat, SamplingParams(response_format={"const": "one two"}), chat_template_kwargs=CONTINUE)

    assert after('"one').content == ' two"'
    with pytest.raises(DrafttreeError, match="cannot begin an answer"):
        after("Sure")
    with pytest.raises(DrafttreeError, match="the role 'user'"):
        llm.generate(CHAT, chat_template_kwargs=CONTINUE)


def test_a_chat_template_is_a_file_or_its_text(checkpoint, tmp_path):
    (tmp_path / "own.jinja").write_text(source := "{{ messages[0].content }}!")
    for given in (source, tmp_path / "own.jinja"):
        llm = LLM(checkpoint(), None, chat_template=given)
        assert llm._runtime.tokenizer.decode(llm.encode(CHAT)) == "Hi!"
    with pytest.raises(DrafttreeError, match="chat_template is 'chatml'"):
        LLM(checkpoint(), None, chat_template="chatml")


def test_the_library_streams_a_call_as_it_is_written(checkpoint):
    llm = LLM(checkpoint(max_position_embeddings=4096), None)
    params = SamplingParams(seed=0, tools=TOOLS, tool_choice="order", parallel_tool_calls=False)
    chunks = list(llm.stream(CHAT, params, Speculation("plain")))
    (call,) = chunks[-1].result.tool_calls
    start, *pieces, end = (event for chunk in chunks for event in chunk.events)
    assert (start, end) == (CallStart(0, call.id, "order"), CallEnd(0))
    assert len(pieces) > 10 and all(isinstance(piece, CallArguments) for piece in pieces)
    assert "".join(piece.text for piece in pieces) == call.arguments
