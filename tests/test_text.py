"""Streamed text and chat templates."""

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import byte_tokenizer, edited_copy

from drafttree import DrafttreeError
from drafttree.text.loading import read_tokenizer
from drafttree.text.stream import TextStream
from drafttree.text.template import ChatTemplate
from drafttree.text.tokenizer import Tokenizer

BYTES = Tokenizer(byte_tokenizer(), {}, None)
WORDS = ["<s>", "▁Hello", "▁world", "▁", "ly", "!\n\nNext", "<0xE2>", "<0x82>", "<0xAC>"]


def sentencepiece():
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: i for i, word in enumerate(WORDS)}, [], byte_fallback=True)
    )
    kinds = tokenizers.decoders
    core.decoder = kinds.Sequence([kinds.Replace("▁", " "), kinds.ByteFallback(), kinds.Fuse(), kinds.Strip(" ", 1, 0)])
    core.add_special_tokens(["<s>"])
    return Tokenizer(core, {}, None)


def stream(tokenizer, tokens, stops=(), context=()):
    text, pieces = TextStream(tokenizer, stops, context), []
    for token in tokens:
        text.add(token)
        if text.stopped:
            break
        pieces.append(text.release(False))
    return [*pieces, text.release(True)]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_character_is_split(text):
    pieces = stream(BYTES, BYTES.encode(text))
    assert "".join(pieces) == text


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 257)))
def test_any_bytes_stream_as_they_decode(tokens):
    assert "".join(stream(BYTES, tokens)) == BYTES.decode(tokens)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([[0], [1], [2], [3], [4], [6, 7, 8]])))
def test_sentencepiece_keeps_its_spaces(groups):
    tokens = [token for group in groups for token in group]
    assert "".join(stream(sentencepiece(), tokens)) == sentencepiece().decode(tokens)


def test_a_continuation_keeps_its_leading_space():
    assert "".join(stream(sentencepiece(), [2, 4], context=[0, 1])) == " worldly"
    assert "".join(stream(sentencepiece(), [2, 4], context=[1, 6, 7, 8, 6, 7, 8])) == " worldly"


def test_a_stop_string_may_end_inside_a_token():
    assert "".join(stream(sentencepiece(), [1, 2, 5, 1], ["\n\n"])) == "Hello world!"
    assert stream(sentencepiece(), [1, 2, 5, 1], ["ld!\n"]) == ["Hello", " wor", ""]


def test_the_start_of_a_stop_string_is_released_when_it_comes_to_nothing():
    assert stream(sentencepiece(), [1, 2, 4, 2], ["world?"]) == ["Hello", " ", "worldly", " ", "world"]


RICH_TEMPLATE = """
{%- set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {{ bos_token }}{% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ seen.count }} {{ strftime_now('%Y') }} {{ tools is none }} {{ mood | tojson(indent=1) }}
"""


@pytest.mark.parametrize("place", ["own file", "config", "list"])
def test_templates_render_as_in_transformers(checkpoint, tmp_path, place):
    in_config = {"config": RICH_TEMPLATE, "list": [{"name": "default", "template": RICH_TEMPLATE}]}.get(place, "old")
    folder = edited_copy(checkpoint(), tmp_path, "tokenizer_config.json", chat_template=in_config)
    (folder / "chat_template.jinja").unlink()
    if place == "own file":
        (folder / "chat_template.jinja").write_text(RICH_TEMPLATE)
    messages = [{"role": "system", "content": "no"}, {"role": "user", "content": "<b>naïve</b> & 'co'"}]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, mood={"z": 1, "a": 2}
    )
    assert read_tokenizer(folder).encode_chat(messages, {"mood": {"z": 1, "a": 2}}) == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_reaches_for_python_is_an_error(source, reason):
    with pytest.raises(DrafttreeError, match=reason):
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hi"}], {})
