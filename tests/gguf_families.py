"""Writes tiny models of the newer families as GGUF, with the conventions of llama.cpp's converter."""

import json
import math

import gguf
import numpy as np
from gguf_files import save_gguf, tokenizer_metadata
from tiny import FULL, SLIDING, reference_model

ARCHITECTURES = {"qwen3_5_text": "qwen35", "gemma3_text": "gemma3", "ministral3": "mistral3"}
ARCHITECTURES |= {"gemma4_text": "gemma4", "gemma4_unified_text": "gemma4"}
# The gguf package has no names for LFM3.
LFM3_NAMES = {
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}


def _rope_keys(rope):
    keys = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    names = {
        "original_max_position_embeddings": "rope.scaling.original_context_length",
        "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "llama_4_scaling_beta": "attention.temperature_scale",
    }
    return keys | {name: rope[key] for key, name in names.items() if key in rope}


def _still_pairs(head_size, rope):
    turning = int(head_size * rope["partial_rotary_factor"] / 2)
    return np.float32([1] * turning + [1e30] * (head_size // 2 - turning))


def _permute(config, keys, tensors):
    for name, values in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = (
                values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )


def _phi3(config, keys, tensors):
    rope = config.rope_parameters
    keys["attention.sliding_window"] = config.sliding_window or 0
    keys["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
    if "long_factor" in rope:
        original = config.original_max_position_embeddings
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
        tensors |= {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}


def _qwen35(config, keys, tensors):
    key_heads, value_heads, size = (
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_value_head_dim,
    )
    keys |= {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * size,
        "rope.dimension_count": config.head_dim // 4,
        "block_count": config.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
    }
    heads = np.arange(value_heads).reshape(key_heads, -1).T.ravel()  # Head h comes to use key head h % key_heads.
    rows = (heads[:, None] * size + np.arange(size)).ravel()
    for name in list(tensors):
        values, part = tensors.pop(name), name.partition("linear_attn.")[2].removesuffix(".weight")
        if part in ("in_proj_qkv", "conv1d", "in_proj_z"):
            values = np.concatenate([values[: -len(rows)], values[-len(rows) :][rows]]).squeeze()
        elif part in ("in_proj_a", "in_proj_b", "dt_bias"):
            values = values[heads]
        elif part == "A_log":
            values = -np.exp(values[heads])
        elif part == "out_proj":
            values = values[:, rows]
        elif name.endswith("norm.weight") and not part:
            values = values + 1
        tensors[name.replace("dt_bias", "dt_proj.bias")] = values
    tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = np.ones(config.hidden_size, np.float32)


def _gemma(config, keys, tensors):
    keys["attention.sliding_window"] = config.sliding_window
    keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in config.layer_types]
    keys["rope.freq_base_swa"] = float(config.rope_parameters[SLIDING]["rope_theta"])
    keys["final_logit_softcapping"] = getattr(config, "final_logit_softcapping", None)


def _gemma3(config, keys, tensors):
    _gemma(config, keys, tensors)
    tensors |= {name: values + 1 for name, values in tensors.items() if name.endswith("norm.weight")}


def _gemma4(config, keys, tensors):
    _gemma(config, keys, tensors)
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    keys |= {
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "feed_forward_length": [len(tensors[f"model.layers.{i}.mlp.up_proj.weight"]) for i in range(len(layers))],
    }
    tensors["rope_freqs.weight"] = _still_pairs(layers[-1].head_dim, config.rope_parameters[FULL])
    for name in [name for name in tensors if name.endswith("layer_scalar")]:
        tensors[f"{name}.weight"] = tensors.pop(name)
    if config.num_kv_shared_layers:  # Published checkpoints hold these too.
        tensors[f"blk.{len(layers) - 1}.attn_k.weight"] = np.ones((8, config.hidden_size), np.float32)


def _lfm2(config, keys, tensors):
    keys["attention.head_count_kv"] = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
    keys["shortconv.l_cache"] = config.conv_L_cache
    tensors |= {name: values[:, 0] for name, values in tensors.items() if name.endswith("conv.conv.weight")}


def _lfm3(config, keys, tensors):
    _lfm2(config, keys, tensors)
    _gemma(config, keys, tensors)
    tensors["rope_freqs.weight"] = _still_pairs(config.head_dim, config.rope_parameters[FULL])
    tensors["output_norm.weight"] = tensors.pop("model.embedding_norm.weight")
    for index in range(config.num_hidden_layers):
        for ours, theirs in LFM3_NAMES.items():
            if (name := f"model.layers.{index}.{ours}.weight") in tensors:
                tensors[f"blk.{index}.{theirs}.weight"] = tensors.pop(name)


CONVERSIONS = {"smollm3": _permute, "mistral3": _permute, "phi3": _phi3, "qwen35": _qwen35}
CONVERSIONS |= {"gemma3": _gemma3, "gemma4": _gemma4, "lfm2": _lfm2, "lfm3": _lfm3}


def convert(folder, path, dialect=lambda keys, tensors: None):
    """Writes a checkpoint in F32. `dialect` may edit the architecture's keys, and the tensors by their GGUF names."""
    model = reference_model(folder)
    config, raw = model.config, json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    tensors = {name: values.numpy() for name, values in model.state_dict().items()}
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": raw["num_key_value_heads"],
        "attention.key_length": raw["head_dim"],
        "attention.layer_norm_rms_epsilon": raw.get("norm_eps") or raw["rms_norm_eps"],
        **_rope_keys(config.rope_parameters.get(FULL, config.rope_parameters)),
    }
    CONVERSIONS[architecture](config, keys, tensors)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture.replace("lfm3", "lfm2")], config.num_hidden_layers)
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")) or name: values for name, values in tensors.items()
    }
    dialect(keys, tensors)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | tokenizer_metadata(folder)
    save_gguf(
        path, architecture, metadata, {name: (np.ascontiguousarray(values), None) for name, values in tensors.items()}
    )
    return path
