"""Tells the kinds of published draft head apart, and from whole models, by their configs."""

from collections.abc import Mapping
from typing import Any

MODEL_TYPES = {  # Those of transformers, and those that we give to GGUF files.
    "dflash": "dflash",
    "eagle3": "eagle3",
    "qwen3_5_mtp": "mtp",
    "gemma4_assistant": "assistant",
    "gemma4_unified_assistant": "assistant",
}


def head_kind(config: Mapping[str, Any]) -> str | None:
    """One of "dflash" (which includes DSpark and DFlash 2), "eagle3", "mtp" and "assistant". None for a whole model."""
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "dflash" in names or "dspark" in names:
        return "dflash"
    if "eagle3" in names or "draft_vocab_size" in config:  # The original calls itself a Llama.
        return "eagle3"
    return MODEL_TYPES.get(str(config.get("model_type")))
