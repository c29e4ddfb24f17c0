"""Checkpoints as people publish them, against what transformers makes of the same files."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from tiny import END, TEMPLATE, edited_copy, random_tokens, reference_logprobs, reference_model

from drafttree import LLM, DrafttreeError, SamplingParams

CHAT = [{"role": "user", "content": "Hi"}]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
FOR_TOOLS = "{% for t in tools %}<tool_call>{{ t.function.name }} arguments{% endfor %}" + TEMPLATE


@pytest.fixture
def edited(checkpoint, tmp_path):
    return lambda *file, **changes: edited_copy(checkpoint(dtype="float32"), tmp_path, *file, **changes)


def theirs(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500.0, "rope_scaling": None},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500.0, "rope_parameters": {"rope_type": "default", "rope_theta": 90.0}},
        {"rope_scaling": {"rope_type": "default", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "original_max_position_embeddings": 256}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}, "original_max_position_embeddings": 16},
    ],
    ids=str,
)
def test_rope_keys_old_and_new(edited, keys):
    folder, tokens = edited(**{"rope_parameters": None, **keys}), random_tokens(60)
    ours = LLM(folder).generate(tokens, SamplingParams(max_tokens=1, prompt_logprobs=0)).prompt_logprobs
    expected = reference_logprobs(reference_model(folder), tokens)[range(59), tokens[1:]]
    assert np.abs(ours - expected).max() < 2e-3


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_each_of_several_end_tokens_ends_the_text(edited, file):
    folder = edited(file, eos_token_id=[7, 9])
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    llm = LLM(folder)
    for token, count in ((7, 1), (9, 1), (END, 1), (8, 3)):
        assert llm.generate("Hi", SamplingParams(max_tokens=3, logit_bias={token: 99})).token_ids == [token] * count


def test_no_start_token_is_doubled(edited):
    folder = edited()
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.save(str(folder / "tokenizer.json"))
    llm, long = LLM(folder), "x" * 30_000
    assert llm.encode("Hi") == llm.encode("<s>Hi") == theirs(folder).encode("Hi") and llm.encode("Hi")[0] == 1
    assert llm.encode(CHAT) == theirs(folder).apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert llm._runtime.tokenizer.encode("<s>" + long) == llm._runtime.tokenizer.encode(long)
    assert llm.encode("<s><s>Hi")[:3] == [1, 1, llm.encode("Hi")[1]]


def test_tokens_that_only_the_config_adds(edited):
    added = {"0": {"content": "</s>", "special": True}, "258": {"content": "<|end|>", "special": False, "rstrip": True}}
    added["259"] = {"content": "<think>", "special": False}
    folder = edited("tokenizer_config.json", added_tokens_decoder=added, eos_token="<|end|>", pad_token="Z")
    ours, text = LLM(folder)._runtime.tokenizer, "a<think>Zb<|end|>  c"
    tokens = theirs(folder).encode(text)
    assert ours.encode(text) == tokens and ours.end_token == 258 in tokens
    assert ours.decode(tokens) == theirs(folder).decode(tokens, skip_special_tokens=True) == "a<think>bc"


@pytest.mark.parametrize("place", ["files", "list"])
def test_a_template_of_its_own_for_tools(edited, place):
    templates = [{"name": "tool_use", "template": FOR_TOOLS}, {"name": "default", "template": TEMPLATE}]
    folder = edited("tokenizer_config.json", chat_template=templates if place == "list" else "stale")
    if place == "list":
        (folder / "chat_template.jinja").unlink()
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(FOR_TOOLS)
    for tools in (None, TOOLS):
        expected = theirs(folder).apply_chat_template(CHAT, tools, add_generation_prompt=True, return_dict=False)
        assert LLM(folder).encode(CHAT, tools=tools) == expected


def test_a_template_in_a_json_file_of_its_own(edited, llm):
    folder = edited()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert LLM(folder).encode(CHAT) == llm.encode(CHAT)


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("tokenizer_config.json", {"extra_special_tokens": {"image_token": "Z", "marker": "<new>"}}),
        ("tokenizer_config.json", {"model_specific_special_tokens": {"image_token": "Z"}}),
        ("tokenizer_config.json", {"extra_special_tokens": ["Z", "<new>"], "pad_token": "<pad>"}),
        ("tokenizer_config.json", {"extra_special_tokens": {}, "additional_special_tokens": ["<new>", "Z"]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"marker": "Z"}, "additional_special_tokens": ["<new>"]}),
        (
            "tokenizer_config.json",
            {"extra_special_tokens": {"image_token": {"__type": "AddedToken", "content": "Z", "rstrip": True}}},
        ),
        (
            "tokenizer_config.json",
            {
                "added_tokens_decoder": {"258": {"content": "<new>", "special": False}},
                "extra_special_tokens": {"marker": "<new>"},
            },
        ),
        (
            "tokenizer_config.json",
            {
                "added_tokens_decoder": {"258": {"content": "<new>", "special": False}},
                "additional_special_tokens": ["<new>", "Z"],
            },
        ),
        ("special_tokens_map.json", {"extra_special_tokens": {"image_token": "Z"}}),
        ("special_tokens_map.json", {"extra_special_tokens": [{"content": "Z", "rstrip": True}]}),
        ("special_tokens_map.json", {"additional_special_tokens": ["Z"]}),
    ],
    ids=str,
)
def test_extra_special_tokens(checkpoint, tmp_path, file, keys):
    edited_copy(checkpoint(vocab_size=300), tmp_path)
    (tmp_path / "special_tokens_map.json").write_text("{}")
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | keys))
    (tmp_path / "chat_template.jinja").write_text("{{ image_token }}|{{ marker }}|" + TEMPLATE)
    llm, reference = LLM(tmp_path), theirs(tmp_path)
    assert llm.encode(CHAT) == reference.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    tokens = reference.encode("aZ b<new>c")
    assert llm.encode("aZ b<new>c") == tokens
    assert llm._runtime.tokenizer.decode(tokens) == reference.decode(tokens, skip_special_tokens=True)
    assert llm._runtime.tokenizer.fingerprint() == LLM(checkpoint())._runtime.tokenizer.fingerprint()


def test_a_special_token_that_the_model_has_no_row_for_stays_text(edited, llm):
    folder = edited("tokenizer_config.json", extra_special_tokens=["<new>"])
    assert LLM(folder).encode("<new>") == llm.encode("<new>")


@pytest.mark.filterwarnings("error")
def test_suppress_tokens_hold_beside_the_users_own_biases(edited):
    llm = LLM(edited("generation_config.json", suppress_tokens=[-1, 7, 9999]))
    assert llm.generate("Hi", SamplingParams(max_tokens=3, logit_bias={7: 99, 8: 50})).token_ids == [8] * 3


@pytest.mark.parametrize("value", [7, ["seven"]])
def test_suppress_tokens_must_be_a_list_of_ids(edited, value):
    with pytest.raises(DrafttreeError, match="suppress_tokens"):
        LLM(edited("generation_config.json", suppress_tokens=value))
