"""Each family against transformers, on tiny random weights that are large enough for a wrong mask to show."""

import json

import numpy as np
import pytest
from tiny import (
    FULL,
    SLIDING,
    YARN,
    as_array,
    edited_copy,
    log_softmax,
    random_tokens,
    read_text,
    reference_logprobs,
    reference_model,
)

from drafttree.backends import open_backend
from drafttree.backends.native import NativeOps
from drafttree.models import load_model, open_checkpoint
from drafttree.models.base import Feed

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 3.0, 9.0],
    "partial_rotary_factor": 0.5,
}
STRETCHED = {
    FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama, tied and sharded": ("llama", {"tie_word_embeddings": True, "shard": "20KB"}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {}),
    "qwen2, one sliding layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "yarn in full": (
        "llama",
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 3.0, "beta_slow": 0.2, "attention_factor": 1.4}},
    ),
    "smollm3": ("smollm3", {}),
    "smollm3 with a window": (
        "smollm3",
        {"use_sliding_window": True, "sliding_window": 6, "no_rope_layer_interval": 2},
    ),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5 with yarn": (
        "qwen3_5_text",
        {"rope_parameters": YARN | {"mrope_section": [1, 1, 0]}, "tie_word_embeddings": True, "attention_bias": True},
    ),
    "gemma 3": ("gemma3_text", {"tie_word_embeddings": True, "rope_parameters": STRETCHED}),
    "gemma 3 as the 27B": ("gemma3_text", {"query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}),
    "gemma 4 as the E2B": ("gemma4_text", {"tie_word_embeddings": True}),
    "gemma 4 as the 31B": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gemma 4 as the 12B": ("gemma4_unified_text", {}),
    "lfm2": ("lfm2", {}),
    "lfm2 with biases": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm3": ("lfm3", {}),
    "lfm3 without extras": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    "phi-3": ("phi3", {"sliding_window": 7}),
    "phi-4-mini": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "tie_word_embeddings": True},
    ),
    "ministral 3": ("ministral3", {}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "opt": ("opt", {}),
    "opt as the 350M": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 24}),
    "mamba2": ("mamba2", {}),
    "mamba2, slow decay": ("mamba2", {"time_step_limit": (0.0, 0.002), "use_bias": True, "conv_kernel": 2}),
    "mamba2, fast decay": ("mamba2", {"time_step_limit": (9.0, 30.0), "use_conv_bias": False, "n_groups": 1}),
    "granite": ("granitemoehybrid", {}),
    "granite with rope": (
        "granitemoehybrid",
        {"position_embedding_type": "rope", "mamba_n_groups": 3, "tie_word_embeddings": True},
    ),
    "t5": ("t5", {}),
    "flan-t5": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "initializer_factor": 0.6}),
    "bart": ("bart", {"scale_embedding": True}),
}
PARENTS = [-1, 0, 0, 1, 2, 2, 4, 6, 7, 8, 9, 3]


def load(folder, backend="native", format=None):
    return load_model(open_checkpoint(folder), open_backend(backend, "cpu", None), format)


def path_to(node):
    return [] if node < 0 else [*path_to(PARENTS[node]), node]


def errors_against_transformers(folder, backend, ours=None):
    """Over a prompt, a tree, and more text after one of the tree's paths is kept. `ours` is another form of it."""
    model, reference = load(ours or folder, backend), reference_model(folder)
    prompt, tree, after = random_tokens(60), random_tokens(len(PARENTS), 1), random_tokens(3, 2)
    source = 37 if model.max_source else 0

    def expect(tokens):
        return reference_logprobs(reference, prompt + tokens, source)

    state = model.open((), prompt[: source + 1])
    found, expected = [read_text(model, state, prompt, source)], [expect([])]
    found.append(as_array(model, model.forward([Feed(state, tree[:5], PARENTS[:5], 5)]).logits[0]))
    found.append(as_array(model, model.forward([Feed(state, tree[5:], PARENTS[5:], len(tree) - 5)]).logits[0]))
    expected += [expect([tree[i] for i in path_to(node)])[-1:] for node in range(len(tree))]
    model.commit(state, path_to(10))
    found.append(read_text(model, state, after))
    expected.append(expect([tree[i] for i in path_to(10)] + after)[-3:])
    return np.abs(log_softmax(np.concatenate(found)) - np.concatenate(expected))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_fp32_matches_transformers(checkpoint, variant, backend):
    family, options = VARIANTS[variant]
    assert errors_against_transformers(checkpoint(family, dtype="float32", **options), backend).max() < 1e-3


@pytest.mark.parametrize(
    ("variant", "dtype"), [("llama 3", "bfloat16"), ("mistral", "float16"), ("qwen2", "float16"), ("qwen3", "bfloat16")]
)
def test_half_precision_matches_transformers(checkpoint, kernels, variant, dtype):
    family, options = VARIANTS[variant]
    assert errors_against_transformers(checkpoint(family, dtype=dtype, **options), "native").mean() < 0.03


@pytest.mark.parametrize(
    "variant", ["gpt2", "granite with rope", "t5", "bart", "qwen3.5", "gemma 4 as the E2B", "lfm3"]
)
def test_every_kernel_set_runs_every_kind_of_block(checkpoint, kernels, variant):
    family, options = VARIANTS[variant]
    assert errors_against_transformers(checkpoint(family, **options), "native").mean() < 0.03


def test_old_rope_keys_mean_the_same(checkpoint, tmp_path):
    new = checkpoint(dtype="float32", rope_parameters=LLAMA3)
    assert "rope_parameters" in json.loads((new / "config.json").read_text())
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    old = edited_copy(new, tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    ours, theirs = (load(folder).parts.layers[0].blocks[0].rope for folder in (old, new))
    assert ours.usual == theirs.usual


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16", *NativeOps.formats])
def test_logits_have_the_same_bits_at_any_number_of_rows(checkpoint, kernels, format):
    quantized = format in NativeOps.formats
    model = load(checkpoint(dtype="bfloat16" if quantized else format), format=format if quantized else None)
    tokens, results = random_tokens(128), []
    for rows in (1, 2, 3, 5, 8, 17, 64):
        state = model.open()
        results.append(np.concatenate([read_text(model, state, tokens[i : i + rows]) for i in range(0, 128, rows)]))
    assert all(np.array_equal(result, results[0]) for result in results)


def test_the_cache_grows_with_use_and_reuses_its_pages(checkpoint):
    model = load(checkpoint())
    assert len(model.cache._pages) == 0
    for _ in range(3):
        state = model.open()
        read_text(model, state, random_tokens(70))
        model.free(state)
    assert (len(model.cache._pages), model.cache.pages_in_use) == (3, 0)
