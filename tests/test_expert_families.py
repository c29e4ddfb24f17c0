"""The families with experts, in each layout that their files have."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from gguf_families import convert
from safetensors.torch import load_file, save_file
from test_family_files import rename
from test_faults import PLAIN, vary
from test_models import errors_against_transformers, load
from tiny import edited_copy, log_softmax, outcome, random_tokens, read_text, reference_logprobs, reference_model

from drafttree import LLM, DrafttreeError, Speculation
from drafttree.backends.native import NativeOps, decode
from drafttree.formats.tensors import join_mxfp4
from drafttree.models import admit_model, needs_adapter, open_checkpoint
from drafttree.models.memory import TooLarge

GEMMA = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 40}
GEMMA |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
MAIN = {  # As the published models are.
    "qwen3.5": ("qwen3_5_moe_text", {}),
    "gpt-oss": ("gpt_oss", {}),
    "qwen3": ("qwen3_moe", {}),
    "mixtral": ("mixtral", {}),
    "gemma 4": ("gemma4_text", GEMMA | {"hidden_size_per_layer_input": 0}),
    "lfm2": ("lfm2_moe", {}),
    "granite": ("granitemoe", {}),
    "granite hybrid": ("granitemoehybrid", {"num_local_experts": 5, "shared_intermediate_size": 24}),
    "nemotron": ("nemotron_h", {}),
}
VARIANTS = MAIN | {
    "qwen3, partly dense": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "lfm2, scaled": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7}),
    "nemotron, latent": ("nemotron_h", {"moe_latent_size": 20, "mlp_bias": True, "hybrid_override_pattern": "M*E-"}),
    "nemotron, dense": ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
    "granite, dense": ("granitemoehybrid", {}),
}
TEXT = random_tokens(30)


@pytest.fixture
def variant(checkpoint):
    return lambda name, **more: checkpoint(VARIANTS[name][0], dtype="float32", **VARIANTS[name][1] | more)


def logits_of(path, backend="native", format=None):
    model = load(path, backend, format)
    return read_text(model, model.open(), TEXT)


def error_of(path, folder, backend="native"):
    """Over one text, against transformers on `folder`."""
    return np.abs(log_softmax(logits_of(path, backend)) - reference_logprobs(reference_model(folder), TEXT)).max()


def with_tensors(folder, target, tensors, **config):
    save_file(
        {name: values.contiguous() for name, values in tensors.items()},
        edited_copy(folder, target, **config) / "model.safetensors",
    )
    return target


@pytest.mark.parametrize("name", ["gpt-oss", "gemma 4", "nemotron, latent"])  # Each has a block of its own.
def test_a_tree_matches_transformers(variant, name):
    assert errors_against_transformers(variant(name), "native").max() < 1e-3


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "granite, dense"])
def test_both_back_ends_match_transformers_in_both_of_its_layouts(variant, tmp_path, name):
    """It saves the names of the published checkpoints, or else its own, under which experts are stacked and fused."""
    reference = reference_model(variant(name))
    reference.save_pretrained(edited_copy(variant(name), tmp_path), save_original_format=False)
    expected = reference_logprobs(reference, TEXT)
    for folder, backend in ((variant(name), "torch"), (tmp_path, "native")):
        assert np.abs(log_softmax(logits_of(folder, backend)) - expected).max() < 1e-3


@pytest.mark.parametrize("name", [*MAIN, "nemotron, latent", "nemotron, dense", "granite, dense"])
def test_gguf_matches_transformers(variant, tmp_path, name):
    assert error_of(convert(variant(name), tmp_path / "model.gguf"), variant(name)) < 1e-3


def fused(keys, tensors):
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        halves = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, 1)


def scaled(keys, tensors):
    """As in files of NVFP4."""
    for name in [name for name in tensors if name.endswith("_exps.weight")]:
        scales = np.linspace(0.5, 3, len(tensors[name]), dtype=np.float32)
        tensors[name] = tensors[name] / scales[:, None, None]
        tensors |= {name.replace("weight", "scale"): scales, name.replace("weight", "input_scale"): 7 * scales}


def ollama_gpt_oss(keys, tensors):
    keys["rope.scaling.type"] = None
    rename(tensors, out=("attn_output", "attn_out"), sinks=("sinks.weight", "sinks"), norm=("post_attention", "ffn"))
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def ollama_gemma4(keys, tensors):
    rename(tensors, scale=("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"))
    for name in [name for name in tensors if "gate_up" in name]:
        tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = np.split(
            tensors.pop(name), 2, 1
        )


def ollama_nemotron(keys, tensors):
    rename(tensors, narrow=("latent_down", "latent_in"), widen=("latent_up", "latent_out"))
    tensors["mtp.layers.1.mixer.experts.0.up_proj.weight"] = np.ones((3, 3), np.float32)


@pytest.mark.parametrize(
    ("name", "dialect", "label"),
    [
        ("qwen3.5", fused, None),
        ("qwen3", scaled, None),
        ("gpt-oss", ollama_gpt_oss, "gptoss"),
        ("gemma 4", ollama_gemma4, None),
        ("nemotron, latent", ollama_nemotron, None),
    ],
)
def test_other_layouts_of_gguf_match_transformers(variant, tmp_path, name, dialect, label):
    assert error_of(convert(variant(name), tmp_path / "model.gguf", dialect, label), variant(name)) < 1e-3


@pytest.fixture(scope="module")
def mxfp4(checkpoint, tmp_path_factory):
    """gpt-oss with random codes and exponents, as it is published, and in floats with the same values."""
    source, random = checkpoint("gpt_oss", dtype="float32"), np.random.default_rng(0)
    levels = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    floats = load_file(source / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(120, 124, blocks.shape[:-1], np.uint8)
        values = levels[np.stack([blocks & 15, blocks >> 4], -1)] * np.exp2(np.float32(scales) - 127)[..., None, None]
        floats[name] = torch.tensor(values.reshape(experts, outputs, inputs)).mT
        packed |= {f"{name}_blocks": torch.tensor(blocks), f"{name}_scales": torch.tensor(scales)}
    folder = tmp_path_factory.mktemp("mxfp4")
    return (
        with_tensors(source, folder / "packed", packed, quantization_config={"quant_method": "mxfp4"}),
        with_tensors(source, folder / "floats", floats),
    )


def test_mxfp4_keeps_its_values_and_its_size(mxfp4, tmp_path):
    packed, floats = mxfp4
    name = "model.layers.1.mlp.experts.gate_up_proj"
    up = join_mxfp4(open_checkpoint(packed).tensors)[name].item(4).rows_of_each(2, 1, 1)
    expected = load_file(floats / "model.safetensors")[name][4, :, 1::2].T
    assert np.array_equal(decode(up), expected)
    assert np.array_equal(gguf.quants.dequantize(up.raw().reshape(64, -1), gguf.GGMLQuantizationType.MXFP4), expected)
    assert error_of(packed, floats, "torch") < 1e-3
    # The kernels round activations to 8 bits, which can change a row's choice, so here each takes all experts.
    unrouted = [edited_copy(folder, tmp_path / folder.name, num_experts_per_tok=6) for folder in mxfp4]
    assert error_of(*unrouted) < 0.1
    for format in (None, "int8"):
        assert load(packed, format=format).parts.layers[0].experts[0].expert_bytes == 3 * 64 * 64 * 18 // 32


def test_mxfp4_without_its_exponents_is_refused(mxfp4, tmp_path):
    tensors = load_file(mxfp4[0] / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    with pytest.raises(DrafttreeError, match=r"experts\.down_proj_blocks as u8"):
        load(with_tensors(mxfp4[0], tmp_path, tensors))


@pytest.mark.parametrize("name", MAIN)
def test_tied_scores_give_the_same_bits_for_any_tree_batch_chunk_and_threads(variant, tmp_path, name):
    """Experts have equal scores in pairs, and a row takes an odd number, so each row's last choice is a tie."""
    tensors = load_file(variant(name) / "model.safetensors")
    routers = [
        key
        for key in tensors
        if re.search(r"\.(gate|router|router\.\w+)\.(weight|bias)$|(expert|correction)_bias", key)
    ]
    for key in routers:
        tensors[key][1::2] = tensors[key][:-1:2]
    folder = with_tensors(variant(name), tmp_path, tensors, num_experts_per_tok=3)
    weights = "int4" if list(MAIN).index(name) % 2 else "auto"
    alone = LLM(folder, None, threads=1, weights=weights, prefix_cache=False)
    drafted = LLM(folder, folder, threads=3, weights=weights)
    prompts = [random_tokens(length, length) for length in (1, 70, 9)]
    params = [vary(seed=seed, max_tokens=12, logprobs=2) for seed in range(3)]
    expected = [outcome(alone.generate(*own, PLAIN)) for own in zip(prompts, params, strict=True)]
    results = drafted.generate_batch(prompts, params, [Speculation("tree", 9), Speculation("chain"), Speculation()])
    assert routers and list(map(outcome, results)) == expected

    model, chunked = alone._runtime.target, []
    for rows in (1, 7, len(TEXT)):
        state = model.open()
        chunked.append(
            np.concatenate([read_text(model, state, TEXT[at : at + rows]) for at in range(0, len(TEXT), rows)])
        )
    assert np.array_equal(chunked[0], chunked[1]) and np.array_equal(chunked[0], chunked[2])


def held_formats(monkeypatch):
    """Collects each matrix that is loaded from now on, with the format that it is given."""
    held, weight = [], NativeOps.weight
    monkeypatch.setattr(NativeOps, "weight", lambda ops, *given: (held.append(given[:2]), weight(ops, *given))[1])
    return held


@pytest.mark.parametrize("name", MAIN)
def test_only_routers_are_never_quantized(variant, monkeypatch, name):
    held = held_formats(monkeypatch)
    layers = [sparse for layer in load(variant(name), format="int4").parts.layers for sparse in layer.experts]
    outputs = [layers[0].total, 1] if name == "qwen3.5" else [layers[0].total]
    assert [matrix.shape[0] for matrix, format in held if format is None] == outputs * len(layers)


def test_a_float_router_does_not_widen_the_cache(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: values.float() for name, values in tensors.items() if name.endswith(".gate.weight")}
    wide = load(checkpoint("qwen3_moe", dtype="float32"))
    assert load(with_tensors(folder, tmp_path, tensors)).token_bytes == load(folder).token_bytes < wide.token_bytes


@pytest.mark.parametrize("layout", ["modules", "fused", "gguf", "mxfp4"])
def test_a_model_that_cannot_fit_is_refused_with_what_it_would_hold(variant, mxfp4, tmp_path, monkeypatch, layout):
    paths = {"modules": variant("qwen3"), "fused": variant("granite"), "mxfp4": mxfp4[0]}
    path, ops = paths.get(layout) or convert(variant("qwen3"), tmp_path / "model.gguf"), NativeOps(1)
    held = held_formats(monkeypatch)
    sizes = {}
    for format in (None, "int4"):
        held.clear()
        load(path, format=format)
        sizes[format] = sum(ops.weight_bytes(*given) for given in held)
    monkeypatch.setattr(ops, "free_bytes", lambda: 1.1 * sizes["int4"])
    with pytest.raises(TooLarge, match="weights='int4'") as refusal:
        admit_model(open_checkpoint(path), ops)
    assert sizes[None] <= refusal.value.needed_bytes < 1.05 * sizes[None]  # It counts norms and biases too.
    admit_model(open_checkpoint(path), ops, "int4")


def test_a_file_that_cannot_fit_is_refused_before_any_weight_is_read(variant, tmp_path, monkeypatch):
    path, held = convert(variant("gpt-oss"), tmp_path / "model.gguf"), held_formats(monkeypatch)
    monkeypatch.setattr(NativeOps, "free_bytes", lambda ops: 1000)
    with pytest.raises(DrafttreeError, match=r"needs [\d.]+ kB for its weights, and 1\.0 kB of memory is free"):
        LLM(path, None, backend="native")
    assert not held


def test_a_pass_counts_the_experts_of_one_row(variant):
    tensors = load_file(variant("qwen3") / "model.safetensors")
    read = [name for name in tensors if not re.search(r"embed|norm|experts\.[3-6]\.", name)]
    model = load(variant("qwen3"))
    assert model.pass_bytes == 4 * model.pass_weights == 4 * sum(tensors[name].numel() for name in read)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("nemotron", "n_group", 7),
        ("nemotron", "mlp_hidden_act", "gelu"),
        ("gpt-oss", "swiglu_limit", 10.0),
        ("qwen3.5", "norm_topk_prob", False),
        ("mixtral", "scoring_func", "sigmoid"),
    ],
)
def test_routing_that_we_lack_is_refused_by_name_and_left_to_transformers(variant, name, key, value):
    config = json.loads((variant(name) / "config.json").read_text())
    assert not needs_adapter(config, "auto")
    assert needs_adapter(config | {key: value}, "auto")
    with pytest.raises(DrafttreeError, match=f"{key}={value!r}.*backend='torch'"):
        needs_adapter(config | {key: value}, "native")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_group_count": 2}, "expert_group_count=2"),
        ({"expert_gating_func": 2}, "scoring_func='sigmoid'"),
        ({"expert_used_count": [3, 2]}, r"expert_used_count=\[3, 2\]"),
        ({"expert_used_count": 8}, "num_experts_per_tok is 8"),
        ({"expert_count": 6}, r"mlp\.gate\.weight of shape \[6, 48\]"),
    ],
)
def test_a_gguf_file_with_other_routing_is_refused(variant, tmp_path, changes, message):
    with pytest.raises(DrafttreeError, match=message):
        load(convert(variant("qwen3"), tmp_path / "model.gguf", lambda keys, _: keys.update(changes)))


def test_a_missing_expert_is_named(variant, tmp_path):
    tensors = load_file(variant("mixtral") / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    with pytest.raises(DrafttreeError, match=r"experts\.3\.w2\.weight.*there is none"):
        load(with_tensors(variant("mixtral"), tmp_path, tensors))


def test_nemotrons_published_keys_and_its_own_code_change_nothing(variant, tmp_path):
    published = {"layers_block_type": None, "hybrid_override_pattern": "ME*ME", "auto_map": {"AutoConfig": "a.B"}}
    assert error_of(edited_copy(variant("nemotron"), tmp_path, **published), variant("nemotron")) < 1e-3
