"""gpt-oss: experts with a clamped SwiGLU, a sink in each head's softmax, and a window in every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from drafttree.backends.ops import AttentionOptions
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Block, SparseMlp
from drafttree.models.config import FULL, SLIDING
from drafttree.models.experts import read_mixture
from drafttree.models.families.llama import FIXED, Llama
from drafttree.models.loader import Loader
from drafttree.models.rope import ORIGINAL

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "rope_theta": 150000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096},
}


class GptOss(Llama):
    fixed = FIXED | {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}

    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, DEFAULTS)
        mixture = read_mixture(self.config, "intermediate_size")
        self.mixture = replace(mixture, activation="clamped_swiglu", biased=True, interleaved=True)

    def read_layer_types(self) -> list[str]:
        return self.config.layer_types((FULL, SLIDING), lambda index: FULL if index % 2 else SLIDING)

    def options(self, loader: Loader, index: int) -> AttentionOptions:
        sinks = loader.floats(f"model.layers.{index}.self_attn.sinks", self.heads.query_heads)
        return super().options(loader, index)._replace(sinks=loader.ops.from_numpy(sinks[None]))

    def feed_forward(self, loader: Loader, index: int) -> Block:
        name = f"model.layers.{index}"
        return SparseMlp(
            norm=self.norm(loader, f"{name}.post_attention_layernorm"),
            router=self.mixture.router(loader, f"{name}.mlp.router"),
            experts=self.mixture.experts(loader, f"{name}.mlp"),
        )


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """Ollama's own files do not name YaRN. No file says that its ramp is not rounded, as the model's config does."""
    config = gguf_config.read_config(metadata.with_default("rope.scaling.type", "yarn"), tensors, sparse=True)
    return config | {
        "model_type": "gpt_oss",
        "intermediate_size": config.get("moe_intermediate_size"),
        "sliding_window": metadata.hparam("attention.sliding_window", int),
        "layer_types": gguf_config.read_layer_types(metadata, config["num_hidden_layers"], period=2),
        "rope_parameters": config["rope_parameters"] | {"truncate": False},
    }


GGUF_NAMES = {
    **gguf_config.NAMES,
    **gguf_config.expert_names("mlp.experts", router="mlp.router"),
    **gguf_config.in_layers(
        {
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            # In Ollama's own files.
            "attn_sinks": "self_attn.sinks",
            "attn_out": "self_attn.o_proj",
        }
    ),
}
GGUF = dict.fromkeys(("gpt-oss", "gptoss"), GgufMap(_gguf_config, gguf_config.split_even_qkv, GGUF_NAMES))
