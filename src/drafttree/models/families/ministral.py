"""Ministral 3: a Mistral with YaRN, whose queries grow with their position."""

from collections.abc import Mapping
from typing import Any

from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.families.llama import Llama
from drafttree.models.rope import ORIGINAL

DEFAULTS = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        ORIGINAL: 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


class Ministral3(Llama):
    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, DEFAULTS)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    return gguf_config.read_permuted_config(metadata, tensors) | {"model_type": "ministral3"}


GGUF = {"mistral3": GgufMap(_gguf_config, gguf_config.split_and_unpermute, gguf_config.NAMES)}
