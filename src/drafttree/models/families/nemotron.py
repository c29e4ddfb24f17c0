"""Nemotron-H: each layer is only Mamba-2, attention without RoPE, an ungated MLP, or ungated experts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drafttree.backends.ops import AttentionOptions, Norm
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Block, Embedding, Mlp, SparseMlp
from drafttree.models.config import Config, refuse
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.experts import read_mixture
from drafttree.models.families import mamba
from drafttree.models.families.llama import GroupedHeads
from drafttree.models.loader import Loader

MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"  # The letters of `hybrid_override_pattern`.
LETTERS = {
    **{"linear_attention": MAMBA, "mamba": MAMBA, "full_attention": ATTENTION, "attention": ATTENTION},
    **{"mlp": MLP, "moe": EXPERTS},
}
MIXER_KEYS = mamba.MAMBA2_KEYS._replace(heads="mamba_num_heads", state_size="ssm_state_size")
OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
FIXED: dict[str, tuple[Any, ...]] = {
    "mlp_hidden_act": ("relu2",),
    "mamba_hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "sliding_window": (),
    "block_configs": (),  # Sizes that differ by layer.
}


def _read_pattern(config: Config) -> str:
    """A letter for each layer."""
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    given = config.get(key)
    pattern = "".join(LETTERS.get(str(kind), "?") for kind in given) if isinstance(given, list) else given
    if not isinstance(pattern, str) or not 0 < len(pattern) <= 2**14 or set(pattern) - set(LETTERS.values()):
        refuse(key, given, LETTERS if isinstance(given, list) else (MAMBA, ATTENTION, MLP, EXPERTS))
    return pattern


class NemotronH:
    prefix = "backbone."
    ignored = r"^mtp\."

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config({**raw, **{key: raw[older] for older, key in OLDER_KEYS.items() if older in raw}}, DEFAULTS)
        config.require(FIXED)
        self.pattern = _read_pattern(config)
        self.epsilon = config.number("layer_norm_epsilon", 1e-5)
        inner_size = config.size("mamba_num_heads") * config.size("mamba_head_dim", most=2**12)
        self.mixers = mamba.Mixers(config, MIXER_KEYS, self.epsilon, inner_size)
        self.heads = GroupedHeads(config)
        self.hidden_size = self.heads.hidden_size
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings", most=2**30)
        self.tied = bool(config.get("tie_word_embeddings"))
        self.mlp_bias = bool(config.get("mlp_bias"))
        if MLP in self.pattern:
            self.intermediate_size = config.size("intermediate_size")
        if EXPERTS in self.pattern:
            mixture = read_mixture(config, "moe_intermediate_size", sigmoid=True, adjustable=True)
            self.is_latent = config.get("moe_latent_size") is not None
            width = config.size("moe_latent_size", self.hidden_size)
            self.mixture = replace(mixture, width=width, activation="relu2", gated=False)
            self.shared_size = config.size("moe_shared_expert_intermediate_size")

    def _attention(self, loader: Loader, name: str, norm: Norm, layer: int) -> Attention:
        return Attention(
            norm=norm,
            projections=self.heads.projections(loader, name, bias=False),
            output=self.heads.output(loader, name, bias=False),
            layer=layer,
            kv_shape=self.heads.kv_shape,
            options=AttentionOptions(self.heads.head_size**-0.5),
        )

    def _mlp(self, loader: Loader, name: str, norm: Norm | None, size: int) -> Mlp:
        return Mlp(
            norm=norm,
            up=loader.linear(f"{name}.up_proj", size, self.hidden_size, self.mlp_bias),
            output=loader.linear(f"{name}.down_proj", self.hidden_size, size, self.mlp_bias),
            activation="relu2",
        )

    def _experts(self, loader: Loader, name: str, norm: Norm) -> SparseMlp:
        mixture = self.mixture
        selection_bias = loader.floats(f"{name}.gate.e_score_correction_bias", mixture.count)
        block = SparseMlp(
            norm=norm,
            router=mixture.router(loader, f"{name}.gate"),
            experts=mixture.experts(loader, name, selection_bias=selection_bias),
            shared=self._mlp(loader, f"{name}.shared_experts", None, self.shared_size),
        )
        if self.is_latent:
            block.latent = (
                loader.linear(f"{name}.fc1_latent_proj", mixture.width, self.hidden_size, self.mlp_bias),
                loader.linear(f"{name}.fc2_latent_proj", self.hidden_size, mixture.width, self.mlp_bias),
            )
        return block

    def _block(self, loader: Loader, name: str, index: int) -> Block:
        kind, mixer = self.pattern[index], f"{name}.mixer"
        layer = self.pattern[:index].count(kind)  # Its index among the layers of its kind.
        if kind == MAMBA:
            return self.mixers.load(loader, mixer, f"{name}.norm", layer)
        norm = loader.rms_norm(f"{name}.norm", self.hidden_size, self.epsilon)
        if kind == ATTENTION:
            return self._attention(loader, mixer, norm, layer)
        if kind == MLP:
            return self._mlp(loader, mixer, norm, self.intermediate_size)
        return self._experts(loader, mixer, norm)

    def build(self, loader: Loader) -> Decoder:
        root = "model." if "model.norm_f.weight" in loader.unused else ""  # Transformers' own name for the backbone.

        def layer(index: int) -> Sequence[Block]:
            return [self._block(loader, f"{root}layers.{index}", index)]

        names = [f"{root}embeddings", f"{root}embedding"]
        tokens, unembedding = loader.embeddings(names, self.vocab_size, self.hidden_size, self.tied)
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens),
            layers=loader.layers(len(self.pattern), layer),
            norm=loader.rms_norm(f"{root}norm_f", self.hidden_size, self.epsilon),
            unembedding=unembedding,
        )
        return Decoder(loader, parts)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """A layer's tensors tell its type. The last block may be for multi-token prediction, which is left out."""
    hparam = metadata.hparam

    def rows_of(*modules: str) -> int | None:
        endings = tuple(f".{module}.weight" for module in modules)
        return next((tensor.shape[0] for name, tensor in tensors.items() if name.endswith(endings)), None)

    def letter(index: int) -> str:
        signs = {"ssm_in": MAMBA, "attn_output": ATTENTION, "ffn_gate_inp": EXPERTS}
        return next((kind for module, kind in signs.items() if f"blk.{index}.{module}.weight" in tensors), MLP)

    config = gguf_config.read_config(
        metadata, tensors, hparam("attention.layer_norm_epsilon", float, None), sparse=True
    )
    layers = config["num_hidden_layers"] - max(0, hparam("nextn_predict_layers", int, 0))
    return config | {
        **mamba.read_gguf_mixers(metadata, tensors, MIXER_KEYS),
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(map(letter, range(layers))),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_head_dim": hparam("ssm.inner_size", int) // max(1, hparam("ssm.time_step_rank", int)),
        "intermediate_size": rows_of("ffn_up"),
        "moe_shared_expert_intermediate_size": rows_of("ffn_up_shexp"),
        "moe_latent_size": rows_of("ffn_latent_down", "ffn_latent_in"),
    }


def _convert(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """The converter also reorders the rows of Q and K. It does so alike, which changes nothing without RoPE."""
    layers = len(config["hybrid_override_pattern"])
    own = {
        name: tensor
        for name, tensor in tensors.items()
        if not (block := re.match(r"blk\.(\d+)\.", name)) or not layers <= int(block[1]) < config["num_hidden_layers"]
    }
    return mamba.flatten_vectors(gguf_config.split_even_qkv(own, config))


GGUF_NAMES = {
    "token_embd": "model.embeddings",
    "output_norm": "model.norm_f",
    "output": "lm_head",
    **mamba.gguf_names("mixer"),
    **gguf_config.expert_names("mixer.experts", router="mixer.gate"),
    **gguf_config.in_layers(
        {
            "attn_norm": "norm",
            "attn_q": "mixer.q_proj",
            "attn_k": "mixer.k_proj",
            "attn_v": "mixer.v_proj",
            "attn_output": "mixer.o_proj",
            "ffn_up": "mixer.up_proj",
            "ffn_down": "mixer.down_proj",
            "ffn_up_shexp": "mixer.shared_experts.up_proj",
            "ffn_down_shexp": "mixer.shared_experts.down_proj",
            "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
            # In Ollama's own files.
            "ffn_latent_in": "mixer.fc1_latent_proj",
            "ffn_latent_out": "mixer.fc2_latent_proj",
        }
    ),
}
GGUF = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), GgufMap(_gguf_config, _convert, GGUF_NAMES))
