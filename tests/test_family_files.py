"""The newer families in the files that people have: GGUF, Ollama's dialect of it, multimodal and FP8 checkpoints."""

import json
import re

import numpy as np
import pytest
import torch
from gguf_families import convert
from safetensors.torch import load_file, save_file
from test_models import LONGROPE, VARIANTS, errors_against_transformers, load
from tiny import edited_copy, log_softmax, random_tokens, read_text, reference_logprobs, reference_model

from drafttree import LLM, DrafttreeError, SamplingParams
from drafttree.models import needs_adapter

CONVERTED = ["smollm3", "qwen3.5", "qwen3.5 with yarn", "gemma 3", "gemma 4 as the E2B", "gemma 4 as the 31B"]
CONVERTED += ["gemma 4 as the 12B", "lfm2", "lfm3", "phi-3", "phi-4-mini", "ministral 3"]


@pytest.fixture
def variant(checkpoint):
    return lambda name, **more: checkpoint(VARIANTS[name][0], dtype="float32", **VARIANTS[name][1] | more)


@pytest.mark.parametrize("name", CONVERTED)
def test_gguf_matches_transformers(variant, tmp_path, name):
    path = convert(variant(name), tmp_path / "model.gguf")
    assert errors_against_transformers(variant(name), "native", path).max() < 1e-3


def rename(items, **patterns):
    for key in list(items):
        new = key
        for pattern, replacement in patterns.values():
            new = re.sub(pattern, replacement, new)
        items[new] = items.pop(key)


def ollama_qwen35(keys, tensors):
    keys |= {"block_count": 4, "nextn_predict_layers": None, "attention.head_count_kv": [0, 0, 0, 2]}
    rename(tensors, dt=(r"ssm_dt\.bias", "ssm_dt"), mtp=(r"blk\.4\.nextn", "mtp"))
    tensors["v.blk.0.attn_q.weight"] = np.ones((3, 3), np.float32)


def ollama_gemma3(keys, tensors):
    keys |= dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"))
    rename(
        keys, local=("rope.freq_base_swa", "rope.local.freq_base"), full=("rope.freq_base$", "rope.global.freq_base")
    )
    keys["context_length"] = 131072
    tensors["mm.mm_input_projection.weight"] = np.ones((3, 3), np.float32)


def ollama_lfm2(keys, tensors):
    rename(tensors, norm=("token_embd_norm", "output_norm"))


def ollama_mistral3(keys, tensors):
    rename(
        keys, all=("yarn_log_multiplier", "mscale_all_dim"), beta=("attention.temperature_scale", "rope.scaling_beta")
    )


@pytest.mark.parametrize(
    ("name", "dialect"),
    [("qwen3.5", ollama_qwen35), ("gemma 3", ollama_gemma3), ("lfm2", ollama_lfm2), ("ministral 3", ollama_mistral3)],
)
def test_ollamas_dialect_matches_transformers(variant, tmp_path, name, dialect):
    path = convert(variant(name), tmp_path / "model.gguf", dialect)
    assert errors_against_transformers(variant(name), "native", path).max() < 1e-3


def test_a_gguf_matrix_may_have_a_scale_of_its_own(variant, tmp_path):
    def scale(keys, tensors):
        for module in ("blk.3.attn_q", "blk.0.ffn_down", "output"):
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"] * 4
            tensors |= {f"{module}.scale": np.float32([0.25]), f"{module}.input_scale": np.float32([7])}

    path = convert(variant("qwen3.5"), tmp_path / "model.gguf", scale)
    for backend in ("native", "torch"):
        assert errors_against_transformers(variant("qwen3.5"), backend, path).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "wrapper", "text_prefix", "others"),
    [
        ("qwen3.5", "qwen3_5", "model.language_model.", ["model.visual.pos_embed.weight", "mtp.fc.weight"]),
        ("gemma 3", "gemma3", "language_model.model.", ["vision_tower.a.weight", "multi_modal_projector.b"]),
        ("gemma 4 as the E2B", "gemma4", "model.language_model.", ["model.audio_tower.a", "model.embed_vision.b"]),
        (
            "gemma 4 as the E2B",
            "gemma4",
            "model.language_model.",
            ["model.language_model.layers.4.self_attn.v_proj.weight"],
        ),
        ("ministral 3", "mistral3", "language_model.model.", ["vision_tower.a.weight"]),
    ],
)
def test_a_multimodal_checkpoint_loads_its_text_part(variant, tmp_path, name, wrapper, text_prefix, others):
    folder = edited_copy(variant(name), tmp_path)
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": wrapper, "architectures": ["AnyForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()
    head = "language_model.lm_head" if text_prefix.startswith("language") else "lm_head"
    tensors = load_file(folder / "model.safetensors")
    rename(tensors, text=(r"^model\.(language_model\.)?", text_prefix), head=("^lm_head", head))
    save_file(tensors | {other: torch.ones(()) for other in others}, folder / "model.safetensors")
    assert errors_against_transformers(variant(name), "native", folder).max() < 1e-3
    assert LLM(folder, None, backend="native")._runtime.intake.defaults.end_tokens == {0}


def test_fp8_with_a_scale_for_each_matrix_keeps_its_values(variant, tmp_path):
    exact = edited_copy(variant("ministral 3"), tmp_path / "exact")
    settings = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    fp8 = edited_copy(exact, tmp_path / "fp8", quantization_config=settings)
    tensors = load_file(exact / "model.safetensors")
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        stored[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        stored |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): torch.tensor(0.5)}
        tensors[name] = stored[name].float() * scale
    save_file(tensors, exact / "model.safetensors")
    save_file(stored, fp8 / "model.safetensors")
    assert errors_against_transformers(exact, "torch", fp8).max() < 1e-3
    assert errors_against_transformers(exact, "native", fp8).mean() < 0.03  # Some kernels round activations to bf16.
    with pytest.raises(DrafttreeError, match=r"quantization_config=.*128"):
        load(
            edited_copy(
                fp8,
                tmp_path / "blocks",
                quantization_config={"weight_block_size": [128, 128]} | {"quant_method": "fp8"},
            )
        )


def test_gemma_3s_older_keys_mean_the_same(variant, tmp_path):
    older = {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    folder = edited_copy(
        variant("gemma 3"), tmp_path, rope_parameters=None, layer_types=None, sliding_window_pattern=2, **older
    )
    assert errors_against_transformers(variant("gemma 3"), "native", folder).max() < 1e-3


def test_gemma_4s_older_keys_mean_the_same(variant, tmp_path):
    source = variant("gemma 4 as the 31B")
    folder = edited_copy(source, tmp_path, per_layer_config=None, global_head_dim=24, num_global_key_value_heads=1)
    assert errors_against_transformers(source, "native", folder).max() < 1e-3


def test_phis_older_keys_and_its_own_code_change_nothing(variant, tmp_path):
    older = {"type": "su", "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]}
    changes = {
        "rope_scaling": older,
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "auto_map": {"AutoConfig": "a.B"},
    }
    folder = edited_copy(variant("phi-4-mini"), tmp_path, rope_parameters=None, **changes)
    assert errors_against_transformers(variant("phi-4-mini"), "native", folder).max() < 1e-3


def test_longrope_takes_its_short_factors_only_under_a_short_limit(variant):
    folder, tokens = variant("phi-4-mini"), random_tokens(20)
    expected = reference_logprobs(reference_model(folder), tokens)  # Transformers goes by the text's length.
    errors = []
    for limit in (32, 33):
        model = LLM(folder, None, max_context=limit)._runtime.target
        errors.append(np.abs(log_softmax(read_text(model, model.open(), tokens)) - expected).max())
    assert errors[0] < 1e-3 < 0.1 < errors[1]


def test_per_layer_embeddings_stay_in_the_file(variant):
    folder = variant("gemma 4 as the E2B")
    model, tensors = load(folder), load_file(folder / "model.safetensors")
    matrices = sum(
        values.numel() for name, values in tensors.items() if values.ndim == 2 and "tokens_per_layer" not in name
    )
    assert isinstance(model.parts.per_layer_table._bytes, np.memmap)
    assert model.pass_weights == matrices


def test_a_prompt_skips_the_layers_that_share_a_cache(variant, monkeypatch):
    llm, rows = LLM(variant("gemma 4 as the E2B"), None), []
    gated = llm._runtime.ops.gated
    monkeypatch.setattr(llm._runtime.ops, "gated", lambda x, *rest: (rows.append(x.rows), gated(x, *rest))[1])
    llm.generate(random_tokens(100), SamplingParams(max_tokens=1))
    assert rows == [100, 100, 1, 1, 1]


def test_a_feature_that_a_newer_family_lacks_still_goes_to_transformers(variant):
    config = json.loads((variant("gemma 3") / "config.json").read_text()) | {"attn_logit_softcapping": 5.0}
    assert needs_adapter(config, "auto")
    with pytest.raises(DrafttreeError, match=r"attn_logit_softcapping=5\.0.*backend='torch'"):
        needs_adapter(config, "native")
