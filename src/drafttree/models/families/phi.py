"""Phi-3 and Phi-4: a Llama with fused projections, and mostly with LongRoPE."""

from collections.abc import Mapping
from typing import Any

from drafttree.backends.ops import Weight
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.families.llama import Llama
from drafttree.models.loader import Loader
from drafttree.models.rope import ORIGINAL

DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
OLD_NAMES_OF_LONGROPE = ("su", "yarn")


class Phi3(Llama):
    def __init__(self, raw: Mapping[str, Any]) -> None:
        scaling = raw.get("rope_scaling")
        if isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) in OLD_NAMES_OF_LONGROPE:
            raw = {**raw, "rope_scaling": scaling | {"rope_type": "longrope"}}
        super().__init__(raw, DEFAULTS if raw.get("rope_parameters") else {**DEFAULTS, ORIGINAL: 4096})

    def projections(self, loader: Loader, name: str) -> list[Weight]:
        heads = self.heads
        outputs = [count * heads.head_size for count in (heads.query_heads, heads.kv_shape.heads, heads.kv_shape.heads)]
        return loader.linears(f"{name}.qkv_proj", outputs, self.hidden_size)

    def gate_and_up(self, loader: Loader, name: str, size: int) -> list[Weight]:
        return loader.linears(f"{name}.gate_up_proj", [size, size], self.hidden_size)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    window = metadata.hparam("attention.sliding_window", int, 0)
    return gguf_config.read_config(metadata, tensors) | {"sliding_window": window}


GGUF_NAMES = gguf_config.NAMES | gguf_config.in_layers({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
GGUF = {"phi3": GgufMap(_gguf_config, lambda tensors, _: tensors, GGUF_NAMES)}
