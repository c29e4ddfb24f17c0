"""Bad input raises DrafttreeError, in one line that names the value."""

import contextlib
import math

import pytest
from tiny import VOCABULARY, edited_copy, pages_in_use

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.backends.native import NativeOps


@contextlib.contextmanager
def refused(pattern):
    with pytest.raises(DrafttreeError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", "hot"),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("min_p", -1),
        ("seed", 2**64),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("min_tokens", None),
        ("stop", [""]),
        ("stop", 3),
        ("repetition_penalty", 0),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {"a": 1}),
        ("logit_bias", [1]),
        ("logprobs", -1),
    ],
)
def test_bad_sampling_params(name, value):
    with refused(name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("prompt", "pattern"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "None"),
        ([1, VOCABULARY], "258.*0 to 257"),
        ([-1], "-1"),
        ([1.5], "1.5"),
        ("x" * 600, "600 tokens.*512"),
        ("\ud800", "invalid character"),
        ([{"role": "user"}], "Message 0"),
    ],
)
def test_bad_prompts(llm, prompt, pattern):
    with refused(pattern):
        llm.stream(prompt)
    with refused(f"Prompt 1: .*{pattern}"):
        llm.generate_batch(["Fine", prompt])
    assert llm.generate("Fine", SamplingParams(max_tokens=1)).token_ids
    assert pages_in_use(llm) == 0


def test_bad_requests(llm, checkpoint):
    for pattern, call in {
        "'medusa'.*auto": lambda: llm.generate("Hi", speculation=Speculation("medusa")),
        "budget is -1": lambda: Speculation("tree", -1),
        "needs a draft model": lambda: LLM(checkpoint()).generate("Hi", speculation=Speculation("tree")),
        "logit_bias is 999": lambda: llm.generate("Hi", SamplingParams(logit_bias={999: 1})),
        "give a SamplingParams": lambda: llm.generate("Hi", {"temperature": 1}),
        "1 entries for 2 prompts": lambda: llm.generate_batch(["a", "b"], [SamplingParams()]),
        "list of prompts": lambda: llm.generate_batch("Hi"),
    }.items():
        with refused(pattern):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int3"},
        {"backend": "jax"},
        {"device": "toaster"},
        {"threads": 0},
        {"max_context": 513},
        {"cache_bytes": 9},
    ],
    ids=str,
)
def test_bad_options(checkpoint, options):
    with refused(str(*options.values())):
        LLM(checkpoint(), **options)


@pytest.mark.parametrize("name", ["./no/such/folder", "not a name!"])
def test_unknown_models(name):
    with refused(name):
        LLM(name)


def test_a_model_that_the_hub_lacks(hub):
    with refused("nobody/nothing.*no such model.*check the name"):
        LLM("nobody/nothing")


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model_type": "parrot"}, "parrot.*llama, mistral"),
        ({"model_type": "marian", "is_encoder_decoder": True}, "marian.*t5, bart"),
        ({"hidden_act": "gelu"}, "hidden_act.*backend='torch'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor is None"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 80}, r"gate_proj.weight of shape \[80, 48\]"),
        ({"num_hidden_layers": 3}, "layers.2.*there is none"),
        ({"num_hidden_layers": 1}, "layers.1.*does not use"),
    ],
)
def test_configs_that_we_do_not_implement(checkpoint, tmp_path, changes, pattern):
    with refused(pattern):
        LLM(edited_copy(checkpoint(), tmp_path, **changes))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_truncated_files(checkpoint, tmp_path, file, kept):
    path = edited_copy(checkpoint(), tmp_path) / file
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with refused(file):
        LLM(tmp_path)


def test_a_missing_shard(checkpoint, tmp_path):
    shard = min(edited_copy(checkpoint(shard="20KB"), tmp_path).glob("*.safetensors"))
    shard.unlink()
    with refused(shard.name):
        LLM(tmp_path)


def test_pickles_are_never_loaded(checkpoint, tmp_path):
    (edited_copy(checkpoint(), tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with refused("never loads pickles"):
        LLM(tmp_path)


@pytest.mark.parametrize("other", [None, "consolidated.safetensors"])
def test_a_folder_without_weights_is_not_said_to_hold_pickles(checkpoint, tmp_path, other):
    (edited_copy(checkpoint(), tmp_path) / "model.safetensors").rename(tmp_path / (other or "notes"))
    with refused("has no model.safetensors"):
        LLM(tmp_path)


def test_a_model_too_large_for_memory(checkpoint, monkeypatch):
    monkeypatch.setattr(NativeOps, "free_bytes", lambda self: 1000)
    with refused("1.0 kB of memory is free"):
        LLM(checkpoint())
