"""Mamba-2, and Granite's dense hybrids of it with attention."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from drafttree.backends.ops import AttentionOptions, MixerShape, MixerWeights
from drafttree.models import rope
from drafttree.models.blocks import Attention, Block, Embedding, Mlp, Scan
from drafttree.models.config import Config, refuse
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.families.llama import GroupedHeads
from drafttree.models.loader import Loader
from drafttree.params import check_number

MAX_TOKENS = 1 << 20  # A recurrence sets no limit on the context.

IS_RECURRENT = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}  # By layer type.


class MixerKeys(NamedTuple):
    """How a family's config spells the mixer's settings."""

    heads: str
    groups: str
    state_size: str
    taps: str
    expand: str
    bias: str
    conv_bias: str


MAMBA2_KEYS = MixerKeys("num_heads", "n_groups", "state_size", "conv_kernel", "expand", "use_bias", "use_conv_bias")
MAMBA2_DEFAULTS = {
    "num_heads": 128,
    "n_groups": 8,
    "state_size": 128,
    "conv_kernel": 4,
    "expand": 2,
    "use_conv_bias": True,
}
GRANITE_KEYS = MixerKeys(
    "mamba_n_heads",
    "mamba_n_groups",
    "mamba_d_state",
    "mamba_d_conv",
    "mamba_expand",
    "mamba_proj_bias",
    "mamba_conv_bias",
)
GRANITE_DEFAULTS = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "num_local_experts": 8,
    "max_position_embeddings": 2048,
}


def _step_limits(given: Any) -> tuple[float, float]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        refuse("time_step_limit", given, ["two numbers"])
    low, high = (math.inf if limit == {"__float__": "Infinity"} else limit for limit in given)
    low = check_number("The lower time_step_limit", low, 0, 1e9)
    return low, check_number("The upper time_step_limit", high, low, math.inf)


class Mixers:
    """The sizes of a model's Mamba-2 blocks, and their loading."""

    def __init__(self, config: Config, keys: MixerKeys, epsilon: float) -> None:
        config.require({"hidden_act": ("silu", "swish")})
        config.require_class("ForCausalLM")
        self.epsilon = epsilon
        self.hidden_size = config.size("hidden_size")
        self.intermediate_size = int(self.hidden_size * config.number(keys.expand))
        heads = config.divisor(keys.heads, self.intermediate_size)
        head_size = self.intermediate_size // heads
        if not 0 < head_size <= 2**12:
            refuse(keys.expand, config.get(keys.expand))
        self.shape = MixerShape(
            heads,
            head_size,
            groups=config.divisor(keys.groups, heads),
            state_size=config.size(keys.state_size, most=2**12),
            taps=config.size(keys.taps, most=16),
        )
        self.bias = bool(config.get(keys.bias))
        self.conv_bias = bool(config.get(keys.conv_bias))
        self.limits = _step_limits(config.get("time_step_limit", (0.0, math.inf)))

    def load(self, loader: Loader, name: str, norm: str, layer: int, scale: float = 1.0) -> Scan:
        shape = self.shape
        channels = self.intermediate_size + 2 * shape.groups * shape.state_size  # The convolution sees x, B and C.
        rates, step_biases, skips = (loader.floats(f"{name}.{part}", shape.heads) for part in ("A_log", "dt_bias", "D"))
        weights = MixerWeights(
            shape,
            loader.convolution(f"{name}.conv1d", channels, shape.taps, self.conv_bias),
            np.stack([-np.exp(rates), step_biases, skips]),
            loader.floats(f"{name}.norm.weight", self.intermediate_size),
            self.epsilon,
            self.limits,
        )
        return Scan(
            norm=loader.rms_norm(norm, self.hidden_size, self.epsilon),
            projections=loader.linears(
                f"{name}.in_proj", [self.intermediate_size, channels, shape.heads], self.hidden_size, self.bias
            ),
            mixer=loader.ops.mixer(weights),
            output=loader.linear(f"{name}.out_proj", self.hidden_size, self.intermediate_size, self.bias),
            layer=layer,
            scale=scale,
        )


class Mamba2:
    prefix = "backbone."
    ignored = "^$"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, MAMBA2_DEFAULTS)
        self.mixers = Mixers(config, MAMBA2_KEYS, config.number("layer_norm_epsilon", 1e-5))
        self.vocab_size = config.size("vocab_size")
        self.layers = config.size("num_hidden_layers", most=2**14)
        self.tied = bool(config.get("tie_word_embeddings"))

    def build(self, loader: Loader) -> Decoder:
        def layer(index: int) -> Sequence[Block]:
            return [self.mixers.load(loader, f"layers.{index}.mixer", f"layers.{index}.norm", index)]

        hidden_size = self.mixers.hidden_size
        tokens, unembedding = loader.embeddings(["embeddings", "embedding"], self.vocab_size, hidden_size, self.tied)
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=MAX_TOKENS,
            embedding=Embedding(tokens),
            layers=loader.layers(self.layers, layer),
            norm=loader.rms_norm("norm_f", hidden_size, self.mixers.epsilon),
            unembedding=unembedding,
        )
        return Decoder(loader, parts)


class Granite:
    prefix = "model."
    ignored = "rotary_emb"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, GRANITE_DEFAULTS)
        config.require({"num_local_experts": (0,), "position_embedding_type": ("rope", "nope")})
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.mixers = Mixers(config, GRANITE_KEYS, self.epsilon)
        self.heads = GroupedHeads(config)
        self.hidden_size = self.heads.hidden_size
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings", most=2**30)
        self.intermediate_size = config.size("shared_intermediate_size", 1024)
        self.is_recurrent = [IS_RECURRENT[kind] for kind in config.layer_types(IS_RECURRENT, lambda _: "mamba")]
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

    def _mlp(self, loader: Loader, index: int) -> Mlp:
        name = f"layers.{index}"
        gate, up = loader.linears(f"{name}.shared_mlp.input_linear", [self.intermediate_size] * 2, self.hidden_size)
        return Mlp(
            gate=gate,
            up=up,
            output=loader.linear(f"{name}.shared_mlp.output_linear", self.hidden_size, self.intermediate_size),
            norm=loader.rms_norm(f"{name}.post_attention_layernorm", self.hidden_size, self.epsilon),
            activation="silu",
            scale=self.residual_scale,
        )

    def build(self, loader: Loader) -> Decoder:
        def layer(index: int) -> Sequence[Block]:
            return self._mamba_or_attention(loader, index), self._mlp(loader, index)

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
