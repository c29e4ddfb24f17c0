"""Reads the config of a Llama-like model, and refuses by name what we do not implement."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from drafttree.errors import DrafttreeError
from drafttree.params import check_integer, check_number

# Each family's defaults for keys that a config leaves out, as in transformers.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}

# Keys that change the computation, with the values that we implement. Null is always accepted.
FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "auto_map": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
}
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    max_context: int
    epsilon: float
    tied: bool
    biased: frozenset[str]  # The projections that have a bias.
    head_norms: bool
    windows: tuple[int, ...]  # One per layer; 0 is full attention.
    frequencies: tuple[float, ...]


def _refuse(key: str, value: Any, supported: Any = ()) -> NoReturn:
    remedy = f"with one of: {', '.join(map(str, supported))}" if supported else "without it"
    raise DrafttreeError(f"The model's config has {key}={value!r:.80}, which is not supported; use a model {remedy}.")


def parse_config(raw: dict[str, Any]) -> LlamaConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        _refuse("model_type", family, FAMILIES)
    raw = {**FAMILIES[family], **raw}
    for key, supported in FIXED.items():
        if raw.get(key) is not None and raw[key] not in supported:
            _refuse(key, raw[key], supported)
    if raw.get("architectures") and "ForCausalLM" not in str(raw["architectures"]):
        _refuse("architectures", raw["architectures"], [f"{family.title()}ForCausalLM"])

    def size(key: str, default: int | None = None, most: int = 2**24) -> int:
        return check_integer(f"The config's {key}", default if raw.get(key) is None else raw[key], 1, most)

    heads = size("num_attention_heads", most=2**14)
    kv_heads = size("num_key_value_heads", heads)
    head_size = size("head_dim", size("hidden_size") // heads, most=2**14)
    if heads % kv_heads:
        _refuse("num_key_value_heads", kv_heads, [f"the divisors of num_attention_heads ({heads})"])
    if head_size % 2:
        _refuse("head_dim", head_size, ["the even numbers"])

    biased = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if raw.get("attention_bias") and family in ("llama", "qwen3"):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if raw.get("mlp_bias") and family == "llama":
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return LlamaConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_context=size("max_position_embeddings", most=2**30),
        epsilon=check_number("The config's rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, 1),
        tied=bool(raw.get("tie_word_embeddings")),
        biased=frozenset(biased),
        head_norms=family == "qwen3",
        windows=_windows(raw, family, size("num_hidden_layers", most=2**14)),
        frequencies=_frequencies(raw, head_size),
    )


def _windows(raw: dict[str, Any], family: str, layers: int) -> tuple[int, ...]:
    window = raw.get("sliding_window")
    if family == "llama" and window is not None:
        _refuse("sliding_window", window)
    if window is None or (family != "mistral" and not raw.get("use_sliding_window")):
        window = 0
    window = check_integer("The config's sliding_window", window, 0, 2**30)
    first = 0 if family == "mistral" else check_integer("max_window_layers", raw.get("max_window_layers", 28), 0)
    kinds = raw.get("layer_types") or ["full_attention" if i < first else "sliding_attention" for i in range(layers)]
    supported = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in supported for kind in kinds):
        _refuse("layer_types", kinds, supported)
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _frequencies(raw: dict[str, Any], head_size: int) -> tuple[float, ...]:
    """RoPE's angle per position for each pair of dimensions, from the old keys or the new ones."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        _refuse("rope_scaling", given)
    rope = {"rope_theta": raw.get("rope_theta", 10000.0), **given}
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    if not isinstance(kind, str) or kind not in ROPE_KEYS:
        _refuse("rope_type", kind, ROPE_KEYS)
    for key, value in rope.items():
        if key not in ("rope_theta", "type", *ROPE_KEYS[kind]) and value not in (None, *FIXED.get(key, ())):
            _refuse(f"the RoPE parameter {key}", value)
    theta, *scaling = (
        check_number(f"The config's RoPE parameter {key}", rope.get(key), 1e-3, 1e15)
        for key in ("rope_theta", *ROPE_KEYS[kind])
    )
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size))
    if kind == "linear":
        frequencies /= scaling[0]
    elif kind == "llama3":
        # Waves that turned often within the original context stay, slow ones are stretched, and those between blend.
        factor, low, high, original_context = scaling
        turns = original_context * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    if (divisors := raw.get("rope_divisors")) is not None:
        if not isinstance(divisors, list) or len(divisors) != len(frequencies):
            _refuse("rope_freqs", divisors, [f"{len(frequencies)} numbers"])
        frequencies /= np.array([check_number("A RoPE divisor", divisor, 1e-3, 1e15) for divisor in divisors])
    return tuple(frequencies.tolist())
