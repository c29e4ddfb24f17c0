"""Reads an EAGLE-3 head's settings and tensor names, in the formats of its several trainers and of GGUF."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.config import SLIDING, Config, refuse
from drafttree.models.families.llama import Llama

LAYER = "model.layers.0"
IGNORED = r"^(d2t|t2d)$|^verifier_|rotary_emb"  # t2d only inverts d2t, and the verifier's tensors serve training.
TAPS = "eagle_aux_hidden_state_layer_ids"
FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")

CLASSES = (
    "LlamaForCausalLM",  # The original.
    "LlamaForCausalLMEagle3",  # SpecForge.
    "Eagle3LlamaForCausalLM",
    "Eagle3Speculator",  # speculators.
    "Eagle3DraftModel",
    "Qwen3Eagle3Model",  # DeepSpec.
)
# Keys that change the computation, with the values that we implement.
FIXED: dict[str, tuple[Any, ...]] = {
    "speculators_model_type": ("eagle3",),
    "num_hidden_layers": (1,),
    "model_type": ("llama", "mistral", "phi3", "qwen2", "qwen3", "eagle3"),  # Whichever it says, the layer is Llama's.
    "logit_scale": (1,),
    "parallel_drafting": (False,),
    "rope_is_neox_style": (True,),
    "quantization_config": (),
}
FIXED_IN_EAGLE_CONFIG: dict[str, tuple[Any, ...]] = {
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
    "next_layer_regular": (True,),
    "parallel_draft_step": (1,),
    "parallel_draft_heads_num_layers": (0, 1),  # Only parallel steps have such heads.
}


class Settings(NamedTuple):
    layer: Llama  # A model of one such layer, with the target's vocabulary.
    taps: Any  # The target's layers whose inputs it reads, unchecked. None if the config leaves them at the default.
    target_width: int
    target_layers: int | None  # If the config says.
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


def _section(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = raw.get(key) or {}
    return section if isinstance(section, dict) else refuse(key, section)


def _read_taps(raw: Mapping[str, Any]) -> Any:
    """speculators and GGUF number the layers whose inputs are read. SpecForge and DeepSpec number the outputs."""
    if inputs := raw.get(TAPS):
        return inputs
    outputs = _section(raw, "eagle_config").get(TAPS) or raw.get("target_layer_ids")
    if not isinstance(outputs, list):
        return outputs
    return [layer + 1 if isinstance(layer, int) else layer for layer in outputs]


def _layer_config(raw: Mapping[str, Any], has_qk_norms: bool) -> dict[str, Any]:
    """A config that means to `Llama` what the trainers' layers do. They inherit keys from targets, and ignore them."""
    rope = _section(raw, "rope_scaling") or _section(raw, "rope_parameters")
    rope = {key: value for key, value in rope.items() if key != "partial_rotary_factor" and value != "mrope"}
    slides = raw.get("layer_types") == [SLIDING] or bool(raw.get("use_sliding_window"))
    return {
        **raw,
        "model_type": "qwen3" if has_qk_norms else "eagle3",
        "architectures": None,
        "layer_types": [SLIDING],
        "use_sliding_window": slides,
        "sliding_window": raw.get("sliding_window") if slides else None,
        "partial_rotary_factor": None,
        "rope_scaling": None,
        "rope_parameters": rope,
    }


def read_settings(checkpoint: Checkpoint) -> Settings:
    """`checkpoint` is from `with_usual_names`."""
    eagle_config = _section(checkpoint.config, "eagle_config")
    for key in eagle_config.keys() - {TAPS, *FLAGS, *FIXED_IN_EAGLE_CONFIG}:
        refuse(f"eagle_config.{key}", eagle_config[key])
    Config(eagle_config, {}).require(FIXED_IN_EAGLE_CONFIG)
    raw = checkpoint.config | _section(checkpoint.config, "transformer_layer_config")
    config = Config(raw, {})
    config.require(FIXED)
    classes = checkpoint.config.get("architectures")
    if classes and classes not in [[name] for name in CLASSES]:
        refuse("architectures", classes, CLASSES)

    has_qk_norms = f"{LAYER}.self_attn.q_norm.weight" in checkpoint.tensors
    layer = Llama(_layer_config(raw, has_qk_norms), defaults={"max_position_embeddings": 2048})
    return Settings(
        layer,
        _read_taps(raw),
        config.size("target_hidden_size", layer.hidden_size),
        config.get("num_target_layers"),
        *(bool(eagle_config.get(flag, raw.get(flag))) for flag in FLAGS),
    )


def checked_taps(settings: Settings, target_layers: int) -> list[int] | None:
    """None if a target of this many layers lacks them. The number of layers stands for the last one's output."""
    taps = settings.taps or [2, target_layers // 2, target_layers - 3]
    is_list = isinstance(taps, list) and all(isinstance(layer, int) for layer in taps)
    rises = is_list and all(lower < upper for lower, upper in pairwise([-1, *taps]))
    if settings.taps and not rises:
        refuse("the target's layers", taps, ["rising lists of layers"])
    return taps if rises and taps[-1] <= target_layers else None


def with_usual_names(checkpoint: Checkpoint) -> Checkpoint:
    """Names the layer as a Llama's first, and takes "model." off all other names."""

    def usual(name: str) -> str:
        return re.sub(r"^(midlayer|layers\.0)\.", f"{LAYER}.", name.removeprefix("model."))

    return replace(checkpoint, tensors={usual(name): tensor for name, tensor in checkpoint.tensors.items()})


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    hparam = metadata.hparam
    config = gguf_config.read_permuted_config(metadata, tensors, hparam("vocab_size", int))
    return config | {
        TAPS: hparam("target_layers", list),
        "target_hidden_size": hparam("target_hidden_size", int),
        "norm_before_residual": hparam("norm_before_residual", bool, False),
        "norm_before_fc": hparam("norm_before_fc", bool, False),
    }


GGUF_NAMES = (
    gguf_config.NAMES | gguf_config.in_layers({"attn_norm_2": "hidden_norm"}) | {"enc.output_norm": "input_norm"}
)
GGUF = {"eagle3": GgufMap(_gguf_config, gguf_config.split_and_unpermute, GGUF_NAMES)}
