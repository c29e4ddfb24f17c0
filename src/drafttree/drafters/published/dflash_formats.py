"""The formats of DFlash, DSpark and DFlash 2, read into one description.

z-lab, SpecForge and DeepSpec add their keys to a Qwen3 config, at the top or in `dflash_config`. speculators nests the
layers' config in its own. GGUF files are translated into the first form.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.config import FULL, SLIDING, Config, refuse
from drafttree.models.families.llama import DEFAULTS
from drafttree.params import check_integer

MOST_BLOCK = 256
MASK_FILE = "mask_embedding.pt"
# Keys that change the computation, with the values that we implement.
FIXED: dict[str, tuple[Any, ...]] = {
    "speculators_model_type": ("dflash", "dspark", "dflash2"),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla",),
    "attention_mode": ("gqa", "mha"),
    "hidden_activation": ("silu",),
    "attention_value_scale": (1,),
    **dict.fromkeys(("shift_label", "causal_head", "attention_sink_bias", "attention_k_eq_v", "gating"), (False,)),
    **dict.fromkeys(("backbone_rotary_base", "context_window", "draft_residual", "aux_hidden_stream"), ()),
}
# A Qwen3 model is refused for these, and a head is not.
HEAD_KEYS = ("architectures", "is_causal", "final_logit_softcapping")


@dataclass(frozen=True)
class DFlashConfig:
    layers: dict[str, Any]  # The config of a Qwen3 model that has the same layers.
    causal: list[bool]  # By layer: whether a row of the block sees only those before it.
    taps: list[int]  # The target's layers whose inputs it reads. Their number stands for the last layer's output.
    target_layers: int | None  # How many layers its target has, if it says.
    block_size: int
    first_row: int  # The row of the block that guesses the token after the anchor.
    mask_token: int
    embedding_scale: float
    logit_scale: float
    softcap: float
    pairs_are_neighbours: bool  # Whether RoPE turns dimensions 2i and 2i + 1 together.
    markov_rank: int  # 0 unless it is DSpark.
    # These are 0 unless it is DFlash 2.
    kernel_size: int
    group_size: int
    selector_rank: int
    selector_top_k: int


def _flatten(raw: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key in ("transformer_layer_config", "dspark_config", "dflash_config"):
        if not isinstance(part := raw.get(key) or {}, dict):
            refuse(key, part)
        nested |= {name: value for name, value in part.items() if value is not None}
    return Config({**raw, **nested}, DEFAULTS["qwen3"] | {"sliding_window": None})


def _count(config: Config, key: str) -> int:
    return config.size(key) if config.get(key) else 0


def _read_taps(config: Config) -> list[int]:
    """speculators numbers the layer that a state enters, and the others the layer that it leaves."""
    is_entering = "aux_hidden_state_layer_ids" in config.raw and not config.get("target_layer_ids")
    key, shift = ("aux_hidden_state_layer_ids", 0) if is_entering else ("target_layer_ids", 1)
    ids = config.get(key)
    if ids is None and not is_entering and config.get("num_target_layers"):  # z-lab's first heads spread them evenly.
        depth, count = config.size("num_target_layers"), config.size("num_hidden_layers", most=2**14)
        ids = [depth // 2] if count == 1 else [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)]
    if not isinstance(ids, list) or not ids:
        refuse(key, ids, ["the lists of layers"])
    return [check_integer(f"A layer in the config's {key}", layer, -shift) + shift for layer in ids]


def _read_attention(config: Config, block_size: int) -> tuple[list[str], int, list[bool]]:
    """Each layer's type, the window of the sliding ones, and whether each is causal."""
    all_slide, may_slide = config.get("use_swa"), config.get("use_sliding_window")
    first_sliding = check_integer("The config's max_window_layers", config.get("max_window_layers", 28), 0)
    kinds = config.layer_types((FULL, SLIDING), lambda index: SLIDING if may_slide and index >= first_sliding else FULL)
    if all_slide:
        kinds = [SLIDING] * len(kinds)

    window = 0
    key = "swa_window_size" if config.get("swa_window_size") else "sliding_window"
    if SLIDING in kinds and (all_slide or may_slide is not False) and config.get(key):
        window = check_integer(f"The config's {key}", config.get(key), block_size, 2**29)

    if kind := config.get("speculators_model_type"):
        is_causal = bool(window) and not config.get("sliding_window_non_causal", kind == "dflash2")
        # Its window does not count the anchor.
        return kinds, window + 1 if window else 0, [is_causal and each == SLIDING for each in kinds]
    given = config.get("is_causal", config.get("causal"))
    return kinds, window, [each == SLIDING if given is None else bool(given) for each in kinds]


def _samples_from_anchor(config: Config) -> bool:
    """DSpark's trainers have the anchor's row guess too. DeepSpec's class is the same for its heads named dflash."""
    names = config.get("speculators_model_type") or [config.get("architectures"), config.get("projector_type")]
    return bool(config.get("sample_from_anchor", "dspark" in str(names).lower()))


def _without_partial_rotation(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Some configs inherit the target's `partial_rotary_factor`. Qwen3's layers, as trained, turn whole heads."""
    return {
        key: _without_partial_rotation(value) if key.startswith("rope_") and isinstance(value, dict) else value
        for key, value in raw.items()
        if key != "partial_rotary_factor"
    }


def read_dflash_config(raw: Mapping[str, Any]) -> DFlashConfig:
    config = _flatten(raw)
    config.require(FIXED)
    block_size = config.size("block_size", 8 if config.get("speculators_model_type") else 16, MOST_BLOCK)
    first_row = 0 if _samples_from_anchor(config) else 1
    check_integer("The config's block_size", block_size, first_row + 1)
    kinds, window, causal = _read_attention(config, block_size)
    layers = {key: value for key, value in _without_partial_rotation(config.raw).items() if key not in HEAD_KEYS}
    layers |= {"model_type": "qwen3", "layer_types": kinds, "use_sliding_window": True, "sliding_window": window}
    kernel_size, selector_rank = _count(config, "conv_kernel_size"), _count(config, "selector_rank")
    if selector_rank and config.get("markov_rank"):
        refuse("markov_rank", config.get("markov_rank"))
    return DFlashConfig(
        layers=layers,
        causal=causal,
        taps=_read_taps(config),
        target_layers=_count(config, "num_target_layers") or None,
        block_size=block_size,
        first_row=first_row,
        mask_token=check_integer(
            "The config's mask_token_id", config.get("mask_token_id"), 0, config.size("vocab_size") - 1
        ),
        embedding_scale=config.number("input_embedding_scale", 1),
        logit_scale=config.number("output_multiplier", 1) or 1,
        softcap=config.number("final_logit_softcapping", 0),
        pairs_are_neighbours=not config.get("rope_is_neox_style", True),
        markov_rank=_count(config, "markov_rank"),
        kernel_size=kernel_size,
        group_size=config.divisor("conv_group_size", config.size("hidden_size")) if kernel_size else 0,
        selector_rank=selector_rank,
        selector_top_k=config.size("selector_top_k", most=1024) if selector_rank else 0,
    )


def with_qwen3_tensors(checkpoint: Checkpoint, config: DFlashConfig, head_size: int) -> Checkpoint:
    """The checkpoint with its layers named and ordered as in a Qwen3 model, and all other tensors at the top."""
    if not checkpoint.is_gguf and (checkpoint.folder / MASK_FILE).exists():
        raise DrafttreeError(
            f"{checkpoint.name} keeps its mask's embedding in {MASK_FILE}, and drafttree never loads pickles; "
            "convert the head to GGUF with llama.cpp, which moves it into the embedding table."
        )
    tensors = {}
    for stored_name, tensor in checkpoint.tensors.items():
        name = stored_name.removeprefix("model.").removeprefix("logit_head.")
        if name.startswith("layers."):
            name = f"model.{name}"
        if name.endswith("_codebook"):
            name += ".weight"
        is_turned = config.pairs_are_neighbours and re.search(r"\.[qk]_(proj|norm)\.", name)
        tensors[name] = replace(tensor, paired_rows=head_size) if is_turned else tensor
    return replace(checkpoint, tensors=tensors)


def _read_gguf(metadata: Metadata, tensors: Tensors, unsupported: Mapping[str, Any]) -> dict[str, Any]:
    """What the two kinds of GGUF file have in common. The keys in `unsupported` may only have the values given."""
    hparam = metadata.hparam
    plain = {"hyper_connection.count": 0, "attention.value_scale": 1, "attention.scale": 0}
    for key, value in {**plain, **unsupported}.items():
        if hparam(key, float, value) != value:
            metadata.refuse(f"{metadata.architecture}.{key}")
    vocab_size = hparam("vocab_size", int, len(metadata.items("tokenizer.ggml.tokens", str)))
    config = gguf_config.read_config(metadata.without("attention.causal"), tensors, vocab_size=vocab_size)
    markov = tensors.get("markov_w1.weight")
    return config | {
        "model_type": "dflash",
        "hidden_act": hparam("hidden_activation", str, "silu"),
        "layer_types": gguf_config.read_layer_types(metadata, config["num_hidden_layers"]),
        "sliding_window": hparam("attention.sliding_window", int, 0),
        "sample_from_anchor": hparam("sample_from_anchor", bool, markov is not None),
        "markov_rank": markov.shape[-1] if markov else 0,
    }


def _read_llama_cpp(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    hparam = metadata.hparam
    sizes = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    return _read_gguf(metadata, tensors, {}) | {
        **{key: hparam(key, int, 0) for key in sizes},
        "aux_hidden_state_layer_ids": metadata.items("dflash.target_layers", int),
        "block_size": hparam("block_size", int, 16),
        "mask_token_id": metadata.get("tokenizer.ggml.mask_token_id", int),
        "is_causal": hparam("attention.causal", bool, None),
        "input_embedding_scale": hparam("embedding_scale", float, None),
        "output_multiplier": hparam("logit_scale", float, None),
        "final_logit_softcapping": hparam("final_logit_softcapping", float, None),
    }


def _read_ik(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """Its files all say that attention is not causal, though their sliding layers are."""
    unsupported = {"dflash.laguna": False, "dflash.backbone_rotary_base": 0, "attention.causal": False}
    return _read_gguf(metadata, tensors, unsupported) | {
        "target_layer_ids": metadata.items("dflash-draft.dflash.target_layer_ids", int),
        "block_size": metadata.hparam("dflash.block_size", int),
        "mask_token_id": metadata.hparam("dflash.mask_token_id", int),
    }


NAMES = {
    **gguf_config.NAMES,
    "enc.output_norm": "hidden_norm",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "conf_proj": "confidence_head.proj",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    **gguf_config.in_layers(
        {
            "attn_conv_base": "attention_conv.base_kernel",
            "attn_conv_proj": "attention_conv.kernel_projection",
            "ffn_conv_base": "mlp_conv.base_kernel",
            "ffn_conv_proj": "mlp_conv.kernel_projection",
        }
    ),
}
IK_NAMES = {
    **NAMES,
    "dflash_fc": "fc",
    "dflash_hidden_norm": "hidden_norm",
    **gguf_config.in_layers({"post_attention_norm": "post_attention_layernorm"}),
}
GGUF = {
    "dflash": GgufMap(_read_llama_cpp, gguf_config.split_even_qkv, NAMES),
    "dflash-draft": GgufMap(_read_ik, gguf_config.split_even_qkv, IK_NAMES),
}
