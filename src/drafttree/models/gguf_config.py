"""What the GGUF files of most families have in common: sizes, RoPE, and the names and order of attention's tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from drafttree.formats.gguf import refuse_damaged
from drafttree.formats.gguf_checkpoint import Metadata, Tensors
from drafttree.models.config import FULL, SLIDING
from drafttree.models.rope import ORIGINAL

MOST_LAYERS = 2**14
MOST_FREQUENCIES = 2**13
SCORING = {0: None, 1: "softmax", 2: "sigmoid", 3: "softmax"}  # By expert_gating_func. 0 leaves it to the family.
# Llama's tensors. Other families change or add some.
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}


def in_layers(names: Mapping[str, str]) -> dict[str, str]:
    """Entries for `GgufMap.names`, from the names within a layer."""
    return {f"blk.{{}}.{theirs}": f"model.layers.{{}}.{ours}" for theirs, ours in names.items()}


def expert_names(experts: str = "mlp.experts", router: str = "mlp.gate") -> dict[str, str]:
    """Entries for `GgufMap.names`, for a layer's router and its stacks of experts."""
    stacks = {f"ffn_{part}_exps": f"{experts}.{part}_proj" for part in ("gate", "up", "gate_up", "down")}
    return in_layers(stacks | {"ffn_gate_inp": router})


def count_layers(metadata: Metadata) -> int:
    layers: int = metadata.hparam("block_count", int)
    if not 0 < layers <= MOST_LAYERS:
        refuse_damaged(metadata.path, f"it claims {layers} layers")
    return layers


def read_layer_types(metadata: Metadata, layers: int, period: int = 1) -> list[str]:
    """Which layers slide. A file has a flag for each, or the period of those that do not, or leaves it at `period`."""
    pattern = metadata.by_layer("attention.sliding_window_pattern", int, layers, period)
    if not metadata.is_list("attention.sliding_window_pattern"):
        pattern = [(index + 1) % period if period else True for index, period in enumerate(pattern)]
    return [SLIDING if slides else FULL for slides in pattern]


def take_numbers(tensors: Tensors, name: str) -> Any:
    """Removes a tensor that is a setting, and returns its values, or None if there is none."""
    tensor = tensors.pop(name, None)
    return tensor.floats().ravel().tolist() if tensor and tensor.count <= MOST_FREQUENCIES else tensor and tensor.shape


def read_rope_parameters(metadata: Metadata, tensors: Tensors, head_size: int) -> dict[str, Any]:
    """A config's `rope_parameters`. Ollama's own files spell some of YaRN's keys in another way."""

    def number(*keys: str) -> Any:
        return next((value for key in keys if (value := metadata.hparam(key, float, 0))), None)

    kind = metadata.hparam("rope.scaling.type", str, "linear")
    parameters = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": metadata.hparam("rope.freq_base", float, 10000.0),
        "factor": number("rope.scaling.factor", "rope.scale_linear") or 1,
        # The quarter keeps rounding from costing a dimension.
        "partial_rotary_factor": (metadata.hparam("rope.dimension_count", int, head_size) + 0.25) / max(1, head_size),
        ORIGINAL: number("rope.scaling.original_context_length"),
        "amplitude": number("rope.scaling.attn_factor"),
        "llama_4_scaling_beta": number("attention.temperature_scale", "rope.scaling_beta"),
        "divisors": take_numbers(tensors, "rope_freqs.weight"),  # Llama 3's scaling, or the pairs that stay still.
        "short_factor": take_numbers(tensors, "rope_factors_short.weight"),
        "long_factor": take_numbers(tensors, "rope_factors_long.weight"),
    }
    if parameters["long_factor"]:
        return parameters | {"rope_type": "longrope", "attention_factor": 1}
    if kind != "yarn":
        return parameters
    # The converter writes `attention_factor` here, which is at least 1, but also `attn_factor`, which nothing reads.
    attention_factor = number("rope.scaling.yarn_attn_factor") or 0
    return parameters | {
        "beta_fast": number("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
        "beta_slow": number("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
        "mscale": 1,
        "mscale_all_dim": number("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
        "attention_factor": attention_factor if attention_factor >= 1 else None,
    }


def _read_experts(metadata: Metadata) -> dict[str, Any]:
    """The keys of a mixture of experts, if the file has one."""
    hparam = metadata.hparam
    if not (count := hparam("expert_count", int, 0)):
        return {}
    for key in ("expert_used_count", "expert_feed_forward_length"):
        if metadata.is_list(key):
            metadata.refuse(f"{metadata.architecture}.{key}", "whose layers all have one value")
    for key, supported in {"expert_group_count": (0, 1), "expert_gating_func": SCORING}.items():
        if hparam(key, int, 0) not in supported:
            metadata.refuse(f"{metadata.architecture}.{key}")
    size = hparam("expert_feed_forward_length", int, 0)
    return {
        "num_local_experts": count,
        "num_experts_per_tok": hparam("expert_used_count", int),
        "moe_intermediate_size": size or max(metadata.by_layer("feed_forward_length", int, count_layers(metadata))),
        "scoring_func": SCORING[hparam("expert_gating_func", int, 0)],
        "norm_topk_prob": hparam("expert_weights_norm", bool, hparam("norm_top_k_prob", bool, True)),  # Or Ollama's.
        "routed_scaling_factor": hparam("expert_weights_scale", float, 0) or 1,
    }


def read_config(
    metadata: Metadata,
    tensors: Tensors,
    epsilon: float | None = None,
    vocab_size: int | None = None,
    sparse: bool = False,
) -> dict[str, Any]:
    """The keys of a Llama's config. Of a size that differs by layer, it has the largest.

    `vocab_size` is for a draft head, which may have no embedding to tell it by.
    A file with experts is refused unless `sparse` is set.
    """
    experts = _read_experts(metadata) if sparse else {}
    if experts:
        metadata = metadata.without("expert_count").with_default(
            "feed_forward_length", experts["moe_intermediate_size"]
        )
    hparam = metadata.hparam
    layers = count_layers(metadata)
    hidden_size = hparam("embedding_length", int)
    heads = max(metadata.by_layer("attention.head_count", int, layers))
    head_size = hparam("attention.key_length", int, hidden_size // max(1, heads))
    for key, value in {"expert_count": 0, "attention.causal": True, "attention.value_length": head_size}.items():
        if hparam(key, float, value) != value:
            metadata.refuse(f"{metadata.architecture}.{key}")
    if not vocab_size and "token_embd.weight" not in tensors:
        refuse_damaged(metadata.path, "it has no token_embd.weight")
    return {
        "model_type": metadata.architecture,
        "vocab_size": vocab_size or tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": hparam("context_length", int),
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": max(metadata.by_layer("feed_forward_length", int, layers)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv", int, layers, heads)),
        "head_dim": head_size,
        "rms_norm_eps": hparam("attention.layer_norm_rms_epsilon", float, *([] if epsilon is None else [epsilon])),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": read_rope_parameters(metadata, tensors, head_size),
        **experts,
    }


def split_qkv(tensors: Tensors, rows_of: Mapping[int, tuple[int, int]]) -> Tensors:
    """Replaces each fused attn_qkv weight or bias with its three parts, which lie one below the other.

    `rows_of` gives the rows of queries and of keys for each attention layer. Other layers are left alone.
    """
    split = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"blk\.(\d+)\.attn_qkv\.(weight|bias)", name)
        if not match or int(match[1]) not in rows_of:
            split[name] = tensor
            continue
        query_rows, key_rows = rows_of[int(match[1])]
        if tensor.shape[0] != (rows := query_rows + 2 * key_rows):
            refuse_damaged(tensor.path, f"its {name} has {tensor.shape[0]} rows, and its heads need {rows}")
        parts = {
            "attn_q": (0, query_rows),
            "attn_k": (query_rows, key_rows),
            "attn_v": (query_rows + key_rows, key_rows),
        }
        for module, (start, count) in parts.items():
            part = name.replace("attn_qkv", module)
            if part in tensors:
                refuse_damaged(tensor.path, f"it has both {name} and {part}")
            split[part] = tensor.rows(start, count)
    return split


def split_even_qkv(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """`split_qkv`, for a model whose layers all have the config's heads."""
    rows = config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    return split_qkv(tensors, dict.fromkeys(range(config["num_hidden_layers"]), rows))


def read_permuted_config(
    metadata: Metadata, tensors: Tensors, vocab_size: int | None = None, sparse: bool = False
) -> dict[str, Any]:
    """`read_config`, for files that need `split_and_unpermute`. That takes whole heads to turn."""
    config = read_config(metadata, tensors, vocab_size=vocab_size, sparse=sparse)
    if metadata.hparam("rope.dimension_count", int, config["head_dim"]) != config["head_dim"]:
        metadata.refuse(f"{metadata.architecture}.rope.dimension_count")
    return config


def split_and_unpermute(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Llama's files also order the rows of Q and K so that RoPE's pairs are neighbours. Ours are half a head apart."""
    return {
        name: replace(tensor, paired_rows=config["head_dim"])
        if re.search(r"\.attn_[qk]\.(weight|bias)", name)
        else tensor
        for name, tensor in split_even_qkv(tensors, config).items()
    }
