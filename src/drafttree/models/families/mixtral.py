"""Mixtral and Qwen3-MoE, which includes Qwen3-Coder: Mistral and Qwen3 with experts in place of their MLPs."""

from collections.abc import Mapping
from typing import Any

from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Block, SparseMlp
from drafttree.models.config import refuse
from drafttree.models.experts import read_mixture
from drafttree.models.families.llama import Llama
from drafttree.models.loader import Loader

MIXTRAL_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
QWEN3_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


class Mixtral(Llama):
    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, MIXTRAL_DEFAULTS)
        self.qkv_bias = self.output_bias = False
        self.mixture = read_mixture(self.config, "intermediate_size")

    def feed_forward(self, loader: Loader, index: int) -> Block:
        layer = f"model.layers.{index}"
        is_published_name = f"{layer}.block_sparse_moe.gate.weight" in loader.unused
        name = f"{layer}.block_sparse_moe" if is_published_name else f"{layer}.mlp"
        return SparseMlp(
            norm=self.norm(loader, f"{layer}.post_attention_layernorm"),
            router=self.mixture.router(loader, f"{name}.gate"),
            experts=self.mixture.experts(loader, name),
        )


class Qwen3Moe(Llama):
    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, QWEN3_DEFAULTS)
        self.qk_norms = True
        self.mlp_bias = False
        self.mixture = read_mixture(self.config, "moe_intermediate_size", adjustable=True)
        self.sparse_period = self.config.size("decoder_sparse_step", 1)
        self.dense_layers = self.config.get("mlp_only_layers", [])
        if not isinstance(self.dense_layers, list):
            refuse("mlp_only_layers", self.dense_layers, ["lists of layers"])

    def feed_forward(self, loader: Loader, index: int) -> Block:
        if index in self.dense_layers or (index + 1) % self.sparse_period:
            return self.mlp(loader, index)
        name = f"model.layers.{index}"
        return SparseMlp(
            norm=self.norm(loader, f"{name}.post_attention_layernorm"),
            router=self.mixture.router(loader, f"{name}.mlp.gate"),
            experts=self.mixture.experts(loader, f"{name}.mlp"),
        )


def _qwen3_gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    return gguf_config.read_config(metadata, tensors, sparse=True) | {"model_type": "qwen3_moe"}


# Mixtral's files say llama, and are read there.
GGUF = {
    "qwen3moe": GgufMap(_qwen3_gguf_config, gguf_config.split_even_qkv, gguf_config.NAMES | gguf_config.expert_names())
}
