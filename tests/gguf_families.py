"""Writes tiny models of the newer families as GGUF, with the conventions of llama.cpp's converter."""

import json
import math
import re

import gguf
import numpy as np
from gguf_files import save_gguf, tokenizer_metadata
from tiny import FULL, SLIDING, reference_model

ARCHITECTURES = {"qwen3_5_text": "qwen35", "gemma3_text": "gemma3", "ministral3": "mistral3"}
ARCHITECTURES |= {"gemma4_text": "gemma4", "gemma4_unified_text": "gemma4"}
ARCHITECTURES |= {"qwen3_5_moe_text": "qwen35moe", "qwen3_moe": "qwen3moe", "mixtral": "llama", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"lfm2_moe": "lfm2moe", "granitemoehybrid": "granitehybrid", "nemotron_h": "nemotron_h_moe"}
# The gguf package has no names for LFM3.
LFM3_NAMES = {
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}
ROUTER_NAMES = {  # By the ending of transformers' name.
    **dict.fromkeys((".gate.weight", "router.weight", "router.proj.weight"), "ffn_gate_inp.weight"),
    **dict.fromkeys(("expert_bias", "e_score_correction_bias"), "exp_probs_b.bias"),
    "router.bias": "ffn_gate_inp.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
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
            halves = values.reshape(-1, 2, keys["attention.key_length"] // 2, values.shape[1])
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)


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
        elif name.endswith("shared_expert_gate.weight"):
            values = values[0]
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


def _lfm2_moe(config, keys, tensors):
    _lfm2(config, keys, tensors)
    keys |= {"leading_dense_block_count": config.num_dense_layers, "expert_gating_func": 2}


def _gpt_oss(config, keys, tensors):
    keys["attention.sliding_window"] = config.sliding_window
    for name in [name for name in tensors if name.endswith("sinks")]:
        tensors[f"{name}.weight"] = tensors.pop(name)


def _mamba(config, keys, tensors, **sizes):
    """The parts that Granite and Nemotron-H share. The converter permutes Q and K even without RoPE."""
    _permute(config, keys, tensors)
    keys |= {f"ssm.{key}": size for key, size in sizes.items()}
    keys["attention.head_count_kv"] = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
    changes = {
        "A_log": lambda values: ("ssm_a", -np.exp(values)[:, None]),
        "D": lambda values: ("ssm_d", values[:, None]),
        "dt_bias": lambda values: ("ssm_dt.bias", values),
        "conv1d.weight": lambda values: ("ssm_conv1d.weight", values[:, 0]),
        "norm.weight": lambda values: ("ssm_norm.weight", values.reshape(sizes["group_count"], -1)),
    }
    for name in list(tensors):
        if (match := re.fullmatch(r"model\.layers\.(\d+)\.(?:mamba|mixer)\.(.+)", name)) and match[2] in changes:
            stored, values = changes[match[2]](tensors.pop(name))
            tensors[f"blk.{match[1]}.{stored}"] = values


def _granite_moe(config, keys, tensors):
    _permute(config, keys, tensors)
    _granite_scales(config, keys)


def _granite_scales(config, keys):
    keys |= {"embedding_scale": config.embedding_multiplier, "residual_scale": config.residual_multiplier}
    keys |= {"attention.scale": config.attention_multiplier, "logit_scale": config.logits_scaling}


def _granite_hybrid(config, keys, tensors):
    sizes = {"conv_kernel": config.mamba_d_conv, "state_size": config.mamba_d_state}
    sizes |= {"inner_size": config.mamba_expand * config.hidden_size, "time_step_rank": config.mamba_n_heads}
    _mamba(config, keys, tensors, group_count=config.mamba_n_groups, **sizes)
    _granite_scales(config, keys)
    keys["rope.scaling.finetuned"] = False
    ending = "_shexp.weight" if config.num_local_experts else ".weight"
    for index in range(config.num_hidden_layers):
        gate, up = np.split(tensors.pop(f"model.layers.{index}.shared_mlp.input_linear.weight"), 2)
        parts = {"gate": gate, "up": up, "down": tensors.pop(f"model.layers.{index}.shared_mlp.output_linear.weight")}
        tensors |= {f"blk.{index}.ffn_{part}{ending}": values for part, values in parts.items()}


def _nemotron(config, keys, tensors):
    sizes = {"conv_kernel": config.conv_kernel, "state_size": config.ssm_state_size, "group_count": config.n_groups}
    inner_size = config.mamba_num_heads * config.mamba_head_dim
    _mamba(config, keys, tensors, time_step_rank=config.mamba_num_heads, inner_size=inner_size, **sizes)
    keys |= {"expert_weights_norm": config.norm_topk_prob, "expert_weights_scale": config.routed_scaling_factor}
    keys |= {"block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1}
    keys["attention.head_count_kv"].append(config.num_key_value_heads)
    tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = np.ones(config.hidden_size, np.float32)
    for name in [name for name in tensors if name.startswith("model.")]:
        tensors[name.replace("model.", "backbone.")] = tensors.pop(name)


def stack_experts(config, tensors):
    """Gives the routers and the experts their GGUF names. Only Gemma's gates and up projections stay fused."""
    for name in list(tensors):
        layer, _, module = name.removeprefix("model.layers.").partition(".")
        if known := next((stored for ending, stored in ROUTER_NAMES.items() if module.endswith(ending)), None):
            tensors[f"blk.{layer}.{known}"] = tensors.pop(name)
        elif match := re.search(r"\bexperts\.(\w+)_proj(_bias)?$", module):
            values, ending = tensors.pop(name), "bias" if match[2] else "weight"
            if config.model_type == "gpt_oss" and ending == "weight":
                values = values.swapaxes(1, 2)
            parts = {match[1]: values}
            if match[1] == "gate_up" and config.model_type != "gemma4_text":
                halves = (values[:, ::2], values[:, 1::2]) if config.model_type == "gpt_oss" else np.split(values, 2, 1)
                parts = dict(zip(("gate", "up"), halves, strict=True))
            tensors |= {f"blk.{layer}.ffn_{part}_exps.{ending}": values for part, values in parts.items()}


def _expert_keys(raw):
    def first(*keys):
        return next((raw[key] for key in keys if raw.get(key)), None)

    return {
        "expert_count": first("num_local_experts", "num_experts", "n_routed_experts"),
        "expert_used_count": first("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
    }


CONVERSIONS = {"smollm3": _permute, "mistral3": _permute, "phi3": _phi3, "qwen35": _qwen35}
CONVERSIONS |= {"gemma3": _gemma3, "gemma4": _gemma4, "lfm2": _lfm2, "lfm3": _lfm3}
CONVERSIONS |= {"qwen35moe": _qwen35, "qwen3moe": lambda *_: None, "llama": _permute, "gpt-oss": _gpt_oss}
CONVERSIONS |= {"lfm2moe": _lfm2_moe, "granitemoe": _granite_moe, "granitehybrid": _granite_hybrid}
CONVERSIONS |= {"nemotron_h_moe": _nemotron}


def convert(folder, path, dialect=lambda keys, tensors: None, label=None):
    """Writes a checkpoint in F32. `dialect` may edit the architecture's keys, and the tensors by their GGUF names.

    `label` is another name for the architecture.
    """
    model = reference_model(folder)
    config, raw = model.config, json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    tensors = {name: values.numpy() for name, values in model.state_dict().items()}
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    rope = getattr(config, "rope_parameters", None)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": raw["num_key_value_heads"],
        "attention.key_length": raw.get("head_dim") or config.hidden_size // config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": raw.get("norm_eps") or raw.get("rms_norm_eps") or raw["layer_norm_epsilon"],
        **(_rope_keys(rope.get(FULL, rope)) if rope else {}),
        **_expert_keys(raw),
    }
    stack_experts(config, tensors)
    CONVERSIONS[architecture](config, keys, tensors)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture.replace("lfm3", "lfm2")], config.num_hidden_layers)
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")) or name: values for name, values in tensors.items()
    }
    dialect(keys, tensors)
    architecture = label or architecture
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | tokenizer_metadata(folder)
    save_gguf(
        path, architecture, metadata, {name: (np.ascontiguousarray(values), None) for name, values in tensors.items()}
    )
    return path
