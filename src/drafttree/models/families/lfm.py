"""LFM2, LFM2.5 and LFM3: short gated convolutions, with attention in some layers. Some models have experts."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.backends.ops import AttentionOptions, MixerShape, MixerWeights
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Block, Mlp, ShortConvolution, SparseMlp
from drafttree.models.config import FULL, SLIDING, Config, refuse
from drafttree.models.experts import read_mixture
from drafttree.models.families.llama import Llama
from drafttree.models.loader import Loader
from drafttree.models.rope import Rope, read_rope_of
from drafttree.params import check_integer

CONVOLUTION = "conv"
DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "norm_eps": 1e-5,
}
MOE_DEFAULTS = DEFAULTS | {
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "use_expert_bias": True,
}
LFM3_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
}
LFM3_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def _mlp_size(raw: Mapping[str, Any]) -> int:
    """LFM2's configs give a size before Llama's old rule: two thirds, a multiplier, and rounding up."""
    config = Config(raw, {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256})
    size = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return size
    unit = config.size("block_multiple_of")
    return -(-int(size * config.number("block_ffn_dim_multiplier")) // unit) * unit


class Lfm2(Llama):
    final_norm = "model.embedding_norm"
    attention_names = ("q_layernorm", "k_layernorm", "out_proj")

    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any] = DEFAULTS) -> None:
        super().__init__({**raw, "intermediate_size": _mlp_size(raw)} if raw["model_type"] == "lfm2" else raw, defaults)
        self.tied = bool(self.config.get("tie_embedding", self.tied))
        self.epsilon = self.config.number("norm_eps")
        self.conv_bias = bool(self.config.get("conv_bias"))
        self.taps = self.config.size("conv_L_cache", most=16)
        if self.hidden_size > 2**14:
            refuse("hidden_size", self.hidden_size, [f"those up to {2**14}"])

    def read_layer_types(self) -> list[str]:
        attending = self.config.get("full_attn_idxs", range(2**14))
        if not isinstance(attending, list | range):
            refuse("full_attn_idxs", attending)
        return self.config.layer_types(
            (CONVOLUTION, FULL, SLIDING), lambda index: FULL if index in attending else CONVOLUTION
        )

    def _convolution(self, loader: Loader, index: int) -> ShortConvolution:
        name, size = f"model.layers.{index}", self.hidden_size
        shape = MixerShape(heads=1, head_size=size, groups=1, state_size=0, taps=self.taps, kind="convolution")
        return ShortConvolution(
            norm=self.norm(loader, f"{name}.operator_norm"),
            projections=loader.linears(f"{name}.conv.in_proj", [size] * 3, size, self.conv_bias),
            mixer=loader.ops.mixer(
                MixerWeights(shape, loader.convolution(f"{name}.conv.conv", size, self.taps, self.conv_bias))
            ),
            output=loader.linear(f"{name}.conv.out_proj", size, size, self.conv_bias),
            layer=self.kinds[:index].count(CONVOLUTION),
        )

    def attention(self, loader: Loader, index: int) -> Attention:
        name, heads = f"model.layers.{index}.self_attn", self.heads
        query_norm, key_norm, output = (f"{name}.{part}" for part in self.attention_names)
        return Attention(
            norm=self.norm(loader, f"model.layers.{index}.operator_norm"),
            projections=self.projections(loader, name),
            output=loader.linear(output, self.hidden_size, heads.query_heads * heads.head_size, self.output_bias),
            layer=index,
            kv_shape=heads.kv_shape,
            options=AttentionOptions(
                heads.head_size**-0.5,
                self.window if self.kinds[index] == SLIDING else 0,
                self.norm(loader, query_norm, heads.head_size),
                self.norm(loader, key_norm, heads.head_size),
            ),
            rope=self.ropes[index],
        )

    def mix(self, loader: Loader, index: int) -> Attention | ShortConvolution:
        return self._convolution(loader, index) if self.kinds[index] == CONVOLUTION else self.attention(loader, index)

    def mlp(self, loader: Loader, index: int, norm: str = "ffn_norm", size: int | None = None) -> Mlp:
        name, size = f"model.layers.{index}", size or self.intermediate_size
        return Mlp(
            norm=self.norm(loader, f"{name}.{norm}"),
            gate=loader.linear(f"{name}.feed_forward.w1", size, self.hidden_size),
            up=loader.linear(f"{name}.feed_forward.w3", size, self.hidden_size),
            output=loader.linear(f"{name}.feed_forward.w2", self.hidden_size, size),
            activation="silu",
        )

    def layer(self, loader: Loader, index: int) -> Sequence[Block]:
        return self.mix(loader, index), self.feed_forward(loader, index)


class Lfm2Moe(Lfm2):
    """All layers but the first few have experts, whose scores are sigmoids."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, MOE_DEFAULTS)
        self.mixture = read_mixture(self.config, "moe_intermediate_size", sigmoid=True, adjustable=True)
        self.dense_layers = check_integer("The config's num_dense_layers", self.config.get("num_dense_layers"), 0)

    def feed_forward(self, loader: Loader, index: int) -> Block:
        if index < self.dense_layers:
            return self.mlp(loader, index)
        name, mixture = f"model.layers.{index}.feed_forward", self.mixture
        bias = loader.floats(f"{name}.expert_bias", mixture.count) if self.config.get("use_expert_bias") else 0.0
        return SparseMlp(
            norm=self.norm(loader, f"model.layers.{index}.ffn_norm"),
            router=mixture.router(loader, f"{name}.gate"),
            experts=mixture.experts(loader, name, selection_bias=bias),
        )


class Lfm3(Lfm2):
    """It adds local layers, a gate for each head, and a norm on each block's output."""

    attention_names = ("q_norm", "k_norm", "o_proj")

    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, LFM3_DEFAULTS)

    def read_layer_types(self) -> list[str]:
        def usual(index: int) -> str:
            return FULL if index % 4 == 2 else SLIDING if index % 4 == 0 and index else CONVOLUTION

        return self.config.layer_types((CONVOLUTION, FULL, SLIDING), usual)

    def read_ropes(self) -> Sequence[Rope | None]:
        # Its first configs call the rotation of half of the pairs "default".
        ropes = {
            kind: read_rope_of(self.config.raw, kind, self.heads.head_size, default, default_kind="proportional")
            for kind, default in LFM3_ROPES.items()
        }
        return [ropes.get(kind) for kind in self.kinds]

    def attention(self, loader: Loader, index: int) -> Attention:
        block = super().attention(loader, index)
        if self.config.get("use_attention_gate"):
            block.gate = loader.linear(
                f"model.layers.{index}.self_attn.gate_proj", self.heads.query_heads, self.hidden_size
            )
        return block

    def layer(self, loader: Loader, index: int) -> Sequence[Block]:
        mix, mlp = self.mix(loader, index), self.mlp(loader, index)
        if self.config.get("use_sandwich_norm"):
            mix.output_norm = self.norm(loader, f"model.layers.{index}.post_operator_norm")
            mlp.output_norm = self.norm(loader, f"model.layers.{index}.post_ffn_norm")
        return mix, mlp


def _gguf_config(metadata: Metadata, tensors: Tensors, sparse: bool = False) -> dict[str, Any]:
    """A layer without KV heads is a convolution."""
    config = gguf_config.read_config(metadata, tensors, sparse=sparse)
    layers = config["num_hidden_layers"]
    window = metadata.hparam("attention.sliding_window", int, 0)
    kinds = gguf_config.read_layer_types(metadata, layers, period=0 if window else 1)
    kv_heads = metadata.by_layer("attention.head_count_kv", int, layers)
    gate = tensors.get("blk.0.ffn_gate.weight")  # Ollama's own files give the MLP's size before its adjustment.
    return config | {
        "layer_types": [kind if heads else CONVOLUTION for kind, heads in zip(kinds, kv_heads, strict=True)],
        "sliding_window": window,
        "conv_L_cache": metadata.hparam("shortconv.l_cache", int),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
        "norm_eps": config["rms_norm_eps"],
        "intermediate_size": gate.shape[0] if gate else config["intermediate_size"],
        "block_auto_adjust_ff_dim": False,
    }


def _moe_gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    return _gguf_config(metadata, tensors, sparse=True) | {
        "model_type": "lfm2_moe",
        "num_dense_layers": metadata.hparam("leading_dense_block_count", int, 0),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in tensors),
    }


def _lfm3_gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    config = _gguf_config(metadata, tensors)
    local = {"rope_theta": metadata.hparam("rope.freq_base_swa", float)}
    return config | {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "use_sandwich_norm": "blk.0.post_attention_norm.weight" in tensors,
    }


GGUF_NAMES = {
    **gguf_config.NAMES,
    "token_embd_norm": "model.embedding_norm",  # The final norm, despite its name.
    "output_norm": "model.embedding_norm",  # In LFM3's files, and in Ollama's own.
    **gguf_config.in_layers(
        {
            "attn_norm": "operator_norm",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.conv": "conv.conv",
            "shortconv.out_proj": "conv.out_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_up": "feed_forward.w3",
            "ffn_down": "feed_forward.w2",
        }
    ),
}
LFM2_NAMES = GGUF_NAMES | gguf_config.in_layers(
    {
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
    }
)
MOE_NAMES = {
    **LFM2_NAMES,
    **gguf_config.expert_names("feed_forward.experts", router="feed_forward.gate"),
    **gguf_config.in_layers({"exp_probs_b.bias": "feed_forward.expert_bias"}),
}
LFM3_NAMES = GGUF_NAMES | gguf_config.in_layers(
    {"attn_gate": "self_attn.gate_proj", "post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"}
)
GGUF = {
    "lfm2": GgufMap(_gguf_config, gguf_config.split_even_qkv, LFM2_NAMES),
    "lfm2moe": GgufMap(_moe_gguf_config, gguf_config.split_even_qkv, MOE_NAMES),
    "lfm3": GgufMap(_lfm3_gguf_config, gguf_config.split_even_qkv, LFM3_NAMES),
}
