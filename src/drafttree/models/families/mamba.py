"""Mamba-2, and Granite's dense hybrids of it with attention."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from drafttree.backends.ops import MixerShape, MixerWeights
from drafttree.models import rope
from drafttree.models.blocks import Attention, Block, Embedding, Mamba, Mlp
from drafttree.models.config import Config, refuse
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.families.llama import GroupedHeads
from drafttree.models.loader import Loader
from drafttree.models.recurrent import HybridDecoder
from drafttree.params import check_number

MAX_TOKENS = 1 << 20  # A recurrence sets no limit of its own.

# The mixer's settings, as each family spells them, with their defaults.
MAMBA2_KEYS = {"num_heads": 128, "n_groups": 8, "state_size": 128, "conv_kernel": 4, "expand": 2}
MAMBA2_KEYS |= {"use_bias": False, "use_conv_bias": True}
GRANITE_KEYS = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}
GRANITE_KEYS |= {"mamba_proj_bias": False, "mamba_conv_bias": True}
RECURRENT = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}


def _step_limits(given: Any) -> tuple[float, float]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        refuse("time_step_limit", given, ["two numbers"])
    low, high = (math.inf if limit == {"__float__": "Infinity"} else limit for limit in given)
    low = check_number("The lower time_step_limit", low, 0, 1e9)
    return low, check_number("The upper time_step_limit", high, low, math.inf)


class Mixers:
    def __init__(self, raw: Mapping[str, Any], keys: Mapping[str, Any], epsilon: float) -> None:
        config = Config(raw, keys)
        config.require({"hidden_act": ("silu", "swish")})
        config.require_class("ForCausalLM")
        heads, groups, state_size, taps, expand, bias, conv_bias = keys
        self.hidden_size, self.epsilon = config.size("hidden_size"), epsilon
        self.intermediate_size = int(self.hidden_size * config.number(expand))
        count = config.divisor(heads, self.intermediate_size)
        if not 0 < self.intermediate_size // count <= 2**12:
            refuse(expand, config.get(expand))
        sizes = config.divisor(groups, count), config.size(state_size, most=2**12), config.size(taps, most=16)
        self.shape = MixerShape(count, self.intermediate_size // count, *sizes)
        self.bias, self.conv_bias = bool(config.get(bias)), bool(config.get(conv_bias))
        self.limits = _step_limits(config.get("time_step_limit", (0.0, math.inf)))

    def load(self, loader: Loader, name: str, norm: str, layer: int, scale: float = 1.0) -> Mamba:
        shape, channels = self.shape, self.intermediate_size + 2 * self.shape.groups * self.shape.state_size
        taps = loader.floats(f"{name}.conv1d.weight", channels, 1, shape.taps)[:, 0].T
        bias = loader.floats(f"{name}.conv1d.bias", channels) if self.conv_bias else np.zeros(channels, np.float32)
        rates, step_biases, skips = (loader.floats(f"{name}.{part}", shape.heads) for part in ("A_log", "dt_bias", "D"))
        weights = MixerWeights(
            shape,
            np.ascontiguousarray(np.vstack([taps, bias])),
            np.stack([-np.exp(rates), step_biases, skips]),
            loader.floats(f"{name}.norm.weight", self.intermediate_size),
            self.epsilon,
            self.limits,
        )
        return Mamba(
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
    prefix, ignored = "backbone.", "^$"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, {})
        self.mixers = Mixers(raw, MAMBA2_KEYS, config.number("layer_norm_epsilon", 1e-5))
        self.vocab_size, self.layers = config.size("vocab_size"), config.size("num_hidden_layers", most=2**14)
        self.tied = bool(config.get("tie_word_embeddings"))

    def build(self, loader: Loader) -> Decoder:
        mixers = self.mixers
        tokens, unembedding = loader.embeddings(
            ["embeddings", "embedding"], self.vocab_size, mixers.hidden_size, self.tied
        )
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=MAX_TOKENS,
            embedding=Embedding(tokens),
            layers=loader.layers(
                self.layers, lambda i: [mixers.load(loader, f"layers.{i}.mixer", f"layers.{i}.norm", i)]
            ),
            norm=loader.rms_norm("norm_f", mixers.hidden_size, mixers.epsilon),
            unembedding=unembedding,
            kv_heads=1,
            head_size=1,
        )
        return HybridDecoder(loader, parts)


class Granite:
    prefix, ignored = "model.", "rotary_emb"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, {"num_local_experts": 8, "max_position_embeddings": 2048})
        config.require({"num_local_experts": (0,), "position_embedding_type": ("rope", "nope"), **rope.IDLE})
        self.mixers, self.heads = Mixers(raw, GRANITE_KEYS, config.number("rms_norm_eps", 1e-6)), GroupedHeads(config)
        self.vocab_size, self.max_context = (
            config.size("vocab_size"),
            config.size("max_position_embeddings", most=2**30),
        )
        self.intermediate_size, count = (
            config.size("shared_intermediate_size", 1024),
            config.size("num_hidden_layers", most=2**14),
        )
        kinds = config.get("layer_types", ["mamba"] * count)
        if not isinstance(kinds, list) or len(kinds) != count or not all(kind in tuple(RECURRENT) for kind in kinds):
            refuse("layer_types", kinds, RECURRENT)
        self.recurrent = [RECURRENT[kind] for kind in kinds]
        self.tied, self.bias = bool(config.get("tie_word_embeddings")), bool(config.get("attention_bias"))
        self.scales = {part: config.number(f"{part}_multiplier", 1) for part in ("embedding", "residual", "attention")}
        self.scales["logits"] = 1 / check_number(
            "The config's logits_scaling", config.get("logits_scaling", 1), 1e-9, 1e9
        )
        rotates = config.get("position_embedding_type") == "rope"
        self.frequencies = rope.read_frequencies(config.raw, self.heads.size) if rotates else ()

    def _layer(self, loader: Loader, index: int) -> Sequence[Block]:
        name, hidden_size, epsilon, scale = (
            f"layers.{index}",
            self.mixers.hidden_size,
            self.mixers.epsilon,
            self.scales["residual"],
        )
        place = self.recurrent[:index].count(self.recurrent[index])  # Among the layers of its kind.
        first: Block
        if self.recurrent[index]:
            first = self.mixers.load(loader, f"{name}.mamba", f"{name}.input_layernorm", place, scale)
        else:
            first = Attention(
                norm=loader.rms_norm(f"{name}.input_layernorm", hidden_size, epsilon),
                **self.heads.load(loader, f"{name}.self_attn", self.bias, self.bias),
                layer=place,
                score_scale=self.scales["attention"],
                scale=scale,
            )
        gate, up = loader.linears(f"{name}.shared_mlp.input_linear", [self.intermediate_size] * 2, hidden_size)
        output = loader.linear(f"{name}.shared_mlp.output_linear", hidden_size, self.intermediate_size)
        norm = loader.rms_norm(f"{name}.post_attention_layernorm", hidden_size, epsilon)
        return first, Mlp(norm=norm, gate=gate, up=up, output=output, activation="silu", scale=scale)

    def build(self, loader: Loader) -> Decoder:
        tokens, unembedding = loader.embeddings(["embed_tokens"], self.vocab_size, self.mixers.hidden_size, self.tied)
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens, self.scales["embedding"]),
            layers=loader.layers(len(self.recurrent), lambda index: self._layer(loader, index)),
            norm=loader.rms_norm("norm", self.mixers.hidden_size, self.mixers.epsilon, self.scales["logits"]),
            unembedding=unembedding,
            kv_heads=self.heads.kv_heads,
            head_size=self.heads.size,
            frequencies=self.frequencies,
        )
        return (HybridDecoder if any(self.recurrent) else Decoder)(loader, parts)
