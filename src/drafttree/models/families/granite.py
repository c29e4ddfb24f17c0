"""Granite: attention or Mamba-2, and then experts, a shared MLP or both. Four multipliers scale its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drafttree.backends.ops import AttentionOptions
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config, rope
from drafttree.models.blocks import Attention, Block, Embedding, Mlp, SparseMlp
from drafttree.models.config import Config
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.experts import read_mixture
from drafttree.models.families import mamba
from drafttree.models.families.llama import GroupedHeads
from drafttree.models.loader import Loader
from drafttree.params import check_integer, check_number

IS_RECURRENT = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}  # By layer type.
MIXER_KEYS = mamba.MixerKeys(
    "mamba_n_heads",
    "mamba_n_groups",
    "mamba_d_state",
    "mamba_d_conv",
    "mamba_expand",
    "mamba_proj_bias",
    "mamba_conv_bias",
)
DEFAULTS = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2048,
}
# What the type granitemoe has in place of the hybrids' settings.
NOT_HYBRID = {"position_embedding_type": "rope", "shared_intermediate_size": 0, "layer_types": None}


class Granite:
    prefix = "model."
    ignored = "rotary_emb"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        is_hybrid = raw["model_type"] == "granitemoehybrid"
        config = Config(raw if is_hybrid else {**raw, **NOT_HYBRID}, DEFAULTS)
        config.require({"hidden_act": ("silu", "swish"), "position_embedding_type": ("rope", "nope")})
        config.require_class("ForCausalLM")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.heads = GroupedHeads(config)
        self.hidden_size = self.heads.hidden_size
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings", most=2**30)
        kinds = config.layer_types(IS_RECURRENT, lambda _: "mamba" if is_hybrid else "attention")
        self.is_recurrent = [IS_RECURRENT[kind] for kind in kinds]
        if any(self.is_recurrent):
            self.mixers = mamba.Mixers(config, MIXER_KEYS, self.epsilon)
        self.mixture = read_mixture(config, "intermediate_size") if config.get("num_local_experts") else None
        self.shared_size = check_integer(
            "The config's shared_intermediate_size",
            config.get("shared_intermediate_size", 1024),
            0 if self.mixture else 1,
            2**24,
        )
        self.tied = bool(config.get("tie_word_embeddings"))
        self.bias = bool(config.get("attention_bias"))
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.residual_scale = config.number("residual_multiplier", 1)
        self.score_scale = config.number("attention_multiplier", 1)
        self.logit_scale = 1 / check_number("The config's logits_scaling", config.get("logits_scaling", 1), 1e-9, 1e9)
        rotates = config.get("position_embedding_type") == "rope"
        self.rope = rope.read_rope(config.raw, self.heads.head_size) if rotates else None

    def _mamba_or_attention(self, loader: Loader, index: int) -> Block:
        name = f"layers.{index}"
        layer = self.is_recurrent[:index].count(self.is_recurrent[index])  # Its index among the layers of its kind.
        if self.is_recurrent[index]:
            return self.mixers.load(loader, f"{name}.mamba", f"{name}.input_layernorm", layer, self.residual_scale)
        return Attention(
            norm=loader.rms_norm(f"{name}.input_layernorm", self.hidden_size, self.epsilon),
            projections=self.heads.projections(loader, f"{name}.self_attn", self.bias),
            output=self.heads.output(loader, f"{name}.self_attn", self.bias),
            layer=layer,
            kv_shape=self.heads.kv_shape,
            options=AttentionOptions(self.score_scale),
            rope=self.rope,
            scale=self.residual_scale,
        )

    def _shared_mlp(self, loader: Loader, name: str) -> Mlp:
        size = self.shared_size
        if loader.is_gguf:
            gate, up = (loader.linear(f"{name}.{part}", size, self.hidden_size) for part in ("gate_proj", "up_proj"))
        else:
            gate, up = loader.linears(f"{name}.input_linear", [size, size], self.hidden_size)
        output = loader.linear(f"{name}.output_linear", self.hidden_size, size)
        return Mlp(gate=gate, up=up, output=output, activation="silu", scale=self.residual_scale)

    def _feed_forward(self, loader: Loader, index: int) -> Block:
        name = f"layers.{index}"
        norm = loader.rms_norm(f"{name}.post_attention_layernorm", self.hidden_size, self.epsilon)
        if not self.mixture:
            return replace(self._shared_mlp(loader, f"{name}.shared_mlp"), norm=norm)
        sparse = f"{name}.block_sparse_moe"
        return SparseMlp(
            norm=norm,
            router=self.mixture.router(loader, f"{sparse}.router.layer", f"{sparse}.router"),
            experts=self.mixture.experts(loader, sparse, scales=self.residual_scale),
            shared=self._shared_mlp(loader, f"{name}.shared_mlp") if self.shared_size else None,
        )

    def build(self, loader: Loader) -> Decoder:
        def layer(index: int) -> Sequence[Block]:
            return self._mamba_or_attention(loader, index), self._feed_forward(loader, index)

        tokens, unembedding = loader.embeddings(["embed_tokens"], self.vocab_size, self.hidden_size, self.tied)
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens, self.embedding_scale),
            layers=loader.layers(len(self.is_recurrent), layer),
            norm=loader.rms_norm("norm", self.hidden_size, self.epsilon, self.logit_scale),
            unembedding=unembedding,
        )
        return Decoder(loader, parts)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """Each architecture is read as a hybrid. A layer without KV heads is Mamba-2, and a multiplier of 0 is none."""
    hparam = metadata.hparam
    config = gguf_config.read_permuted_config(metadata, tensors, sparse=True)
    kv_heads = metadata.by_layer("attention.head_count_kv", int, config["num_hidden_layers"], 1)
    if not all(kv_heads):
        config |= mamba.read_gguf_mixers(metadata, tensors, MIXER_KEYS)
        config["mamba_expand"] = hparam("ssm.inner_size", int) / max(1, config["hidden_size"])
    shared = tensors.get("blk.0.ffn_up_shexp.weight") or tensors.get("blk.0.ffn_up.weight")
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "position_embedding_type": "rope" if hparam("rope.scaling.finetuned", bool, True) else "nope",
        "num_local_experts": config.get("num_local_experts", 0),
        "shared_intermediate_size": shared.shape[0] if shared else 0,
        "embedding_multiplier": hparam("embedding_scale", float, 0) or 1,
        "residual_multiplier": hparam("residual_scale", float, 0) or 1,
        "attention_multiplier": hparam("attention.scale", float, 0) or max(1, config["head_dim"]) ** -0.5,
        "logits_scaling": hparam("logit_scale", float, 0) or 1,
    }


def _convert(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    return mamba.flatten_vectors(gguf_config.split_and_unpermute(tensors, config))


SHARED_NAMES = {
    "ffn_gate": "shared_mlp.gate_proj",
    "ffn_up": "shared_mlp.up_proj",
    "ffn_down": "shared_mlp.output_linear",
}
GGUF_NAMES = {
    **gguf_config.NAMES,
    **gguf_config.expert_names("block_sparse_moe.experts", router="block_sparse_moe.router"),
    **gguf_config.in_layers(SHARED_NAMES | {f"{theirs}_shexp": ours for theirs, ours in SHARED_NAMES.items()}),
    **mamba.gguf_names("mamba"),
}
GGUF = dict.fromkeys(("granite", "granitemoe", "granitehybrid"), GgufMap(_gguf_config, _convert, GGUF_NAMES))
