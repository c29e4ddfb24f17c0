"""Each family reads its config, and names its tensors to build a model from blocks."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from drafttree.formats.gguf_checkpoint import GgufMap
from drafttree.models.base import Model
from drafttree.models.config import Config, refuse
from drafttree.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm,
    llama,
    ministral,
    mixtral,
    nemotron,
    phi,
    qwen3_5,
    smollm3,
)
from drafttree.models.families.bart import Bart
from drafttree.models.families.gpt2 import Gpt2
from drafttree.models.families.llama import Llama
from drafttree.models.families.mamba import Mamba2
from drafttree.models.families.opt import Opt
from drafttree.models.families.t5 import T5
from drafttree.models.loader import Loader


class Family(Protocol):
    """Made from a config alone, so that a model can be refused before its weights are fetched."""

    prefix: str  # Dropped from the start of tensors' names, since some checkpoints have it and others do not.
    ignored: str  # A pattern for the tensors that hold no weights.

    def build(self, loader: Loader) -> Model: ...


FAMILIES: dict[str, Callable[[Mapping[str, Any]], Family]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
    "smollm3": smollm3.SmolLm3,
    "qwen3_5_text": qwen3_5.Qwen35,
    "qwen3_5_moe_text": qwen3_5.Qwen35Moe,
    "qwen3_moe": mixtral.Qwen3Moe,
    "mixtral": mixtral.Mixtral,
    "gpt_oss": gpt_oss.GptOss,
    "gemma3_text": gemma3.Gemma3,
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), gemma4.Gemma4),
    "lfm2": lfm.Lfm2,
    "lfm2_moe": lfm.Lfm2Moe,
    "lfm3": lfm.Lfm3,
    "phi3": phi.Phi3,
    "ministral3": ministral.Ministral3,
    "gpt2": Gpt2,
    "opt": Opt,
    "mamba2": Mamba2,
    **dict.fromkeys(("granitemoe", "granitemoehybrid"), granite.Granite),
    "nemotron_h": nemotron.NemotronH,
    "t5": T5,
    "bart": Bart,
}
# Multimodal models, with the usual type of their text part, which is all that we run.
WRAPPERS = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
}
# By a file's general.architecture.
GGUF_ARCHITECTURES: dict[str, GgufMap] = {
    name: gguf_map
    for module in (llama, smollm3, qwen3_5, gemma3, gemma4, lfm, phi, ministral, mixtral, gpt_oss, granite, nemotron)
    for name, gguf_map in module.GGUF.items()
}
# Their published checkpoints still name the code that they came with, which transformers has since taken over.
OWN_CODE_IS_KNOWN = ("phi3", "lfm3", "lfm2_moe", "nemotron_h")


def _text_part(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of a multimodal model's text part. Any other config is returned as it is."""
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in WRAPPERS:
        return raw
    Config(raw, {}).require_class("ForConditionalGeneration")
    if not isinstance(text := raw.get("text_config"), dict):
        refuse("text_config", text, ["the text model's settings"])
    is_tied = raw.get("tie_word_embeddings", True) or text.get("tie_word_embeddings")  # A stored head still wins.
    return {"model_type": WRAPPERS[name], **text, "tie_word_embeddings": is_tied}


def _check_quantization(given: Any, model_type: str) -> None:
    """Of quantized safetensors we read gpt-oss's MXFP4, and FP8 with one scale for each matrix, as in Ministral 3."""
    method = given.get("quant_method") if isinstance(given, dict) else None
    is_fp8 = method == "fp8" and given.get("weight_block_size", "the default") is None
    if given is not None and not is_fp8 and (method, model_type) != ("mxfp4", "gpt_oss"):
        refuse("quantization_config", given)


def read_family(raw: Mapping[str, Any]) -> Family:
    text = _text_part(raw)
    name = text.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        refuse("model_type", name, FAMILIES)
    _check_quantization(raw.get("quantization_config"), name)
    if name not in OWN_CODE_IS_KNOWN:
        Config(raw, {}).require({"auto_map": ()})
    return FAMILIES[name](text)
