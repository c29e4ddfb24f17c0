"""Gemma 3: local and global attention, and a norm on each block's output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drafttree.backends.ops import AttentionOptions
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Embedding, Mlp
from drafttree.models.config import FULL, SLIDING, refuse
from drafttree.models.decoder import Parts
from drafttree.models.families.llama import Llama
from drafttree.models.loader import Loader
from drafttree.models.rope import Rope, read_rope_of
from drafttree.params import check_number

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
FIXED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "attn_logit_softcapping": (),
}
LAYERS_OF_27B = 62
SCALED_CONTEXT = 131072  # The sizes with this context stretch their global RoPE eightfold.


class Gemma3(Llama):
    fixed = FIXED
    plus_one = True

    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any] = DEFAULTS) -> None:
        super().__init__(raw, defaults)
        self.qk_norms = True
        self.activation = self.config.activation("hidden_activation")
        self.softcap = self.config.number("final_logit_softcapping", 0)
        self.score_scale = (
            check_number("The config's query_pre_attn_scalar", self.config.get("query_pre_attn_scalar", 1), 1e-3, 1e9)
            ** -0.5
        )

    def read_layer_types(self) -> list[str]:
        period = self.config.size("sliding_window_pattern")
        return self.config.layer_types((FULL, SLIDING), lambda index: SLIDING if (index + 1) % period else FULL)

    def read_ropes(self) -> Sequence[Rope | None]:
        config = self.config
        if not isinstance(scaling := config.get("rope_scaling", {}), dict):
            refuse("rope_scaling", scaling)
        older = {  # The keys of configs without `rope_parameters`.
            FULL: {"rope_theta": config.get("rope_theta", 1e6), **scaling},
            SLIDING: {"rope_theta": config.get("rope_local_base_freq", 1e4)},
        }
        ropes = {kind: read_rope_of(config.raw, kind, self.heads.head_size, older[kind]) for kind in older}
        return [ropes[kind] for kind in self.kinds]

    def options(self, loader: Loader, index: int) -> AttentionOptions:
        return super().options(loader, index)._replace(scale=self.score_scale)

    def attention(self, loader: Loader, index: int) -> Attention:
        output_norm = self.norm(loader, f"model.layers.{index}.post_attention_layernorm")
        return replace(super().attention(loader, index), output_norm=output_norm)

    def mlp(self, loader: Loader, index: int, norm: str = "pre_feedforward_layernorm", size: int | None = None) -> Mlp:
        output_norm = self.norm(loader, f"model.layers.{index}.post_feedforward_layernorm")
        return replace(super().mlp(loader, index, norm, size), activation=self.activation, output_norm=output_norm)

    def parts(self, loader: Loader) -> Parts:
        parts = super().parts(loader)
        return replace(parts, embedding=Embedding(parts.embedding.tokens, self.hidden_size**0.5), softcap=self.softcap)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """Ollama's own files have other keys for RoPE's bases, and may lack its scaling and the norms' epsilon."""
    hparam = metadata.hparam
    config = gguf_config.read_config(metadata, tensors, epsilon=1e-6)
    layers = config["num_hidden_layers"]
    full = config["rope_parameters"]
    full["rope_theta"] = hparam("rope.freq_base", float, hparam("rope.global.freq_base", float, 1e6))
    is_ollamas = any(
        hparam(key, float, 0) for key in ("rope.global.freq_base", "vision.block_count", "mm.tokens_per_image")
    )
    if is_ollamas and config["max_position_embeddings"] >= SCALED_CONTEXT:
        full["factor"] = hparam("rope.scaling.factor", float, 8.0)
    local_theta = hparam("rope.freq_base_swa", float, hparam("rope.local.freq_base", float, 1e4))
    window = hparam("attention.sliding_window", int, 0)
    return config | {
        "model_type": "gemma3_text",
        "sliding_window": window,
        "layer_types": gguf_config.read_layer_types(metadata, layers, period=6 if window else 1),
        "rope_parameters": {FULL: full, SLIDING: {"rope_theta": local_theta}},
        # No file says this. It is the head size, but for the 27B.
        "query_pre_attn_scalar": config["hidden_size"] // max(1, config["num_attention_heads"])
        if layers == LAYERS_OF_27B
        else config["head_dim"],
        "final_logit_softcapping": hparam("final_logit_softcapping", float, 0),
    }


GGUF_NAMES = gguf_config.NAMES | gguf_config.in_layers(
    {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
)
GGUF = {"gemma3": GgufMap(_gguf_config, gguf_config.split_even_qkv, GGUF_NAMES)}
