"""Mamba-2, and its blocks for the hybrids that have them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from drafttree.backends.ops import Floats, MixerShape, MixerWeights
from drafttree.formats.gguf_checkpoint import Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Block, Embedding, Scan
from drafttree.models.config import Config, refuse
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.loader import Loader
from drafttree.params import check_number

MAX_TOKENS = 1 << 20  # A recurrence sets no limit on the context.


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


def _step_limits(given: Any) -> tuple[float, float]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        refuse("time_step_limit", given, ["two numbers"])
    low, high = (math.inf if limit == {"__float__": "Infinity"} else limit for limit in given)
    low = check_number("The lower time_step_limit", low, 0, 1e9)
    return low, check_number("The upper time_step_limit", high, low, math.inf)


def decay_rates(loader: Loader, name: str, heads: int) -> Floats:
    """Each head's -exp(A_log). GGUF's converter has computed that already."""
    return loader.floats(f"{name}.A", heads) if loader.is_gguf else -np.exp(loader.floats(f"{name}.A_log", heads))


class Mixers:
    """The sizes of a model's Mamba-2 blocks, and their loading."""

    def __init__(self, config: Config, keys: MixerKeys, epsilon: float, inner_size: int = 0) -> None:
        """`inner_size` is for a config that does not give the heads' total width as a multiple of the hidden size."""
        config.require({"hidden_act": ("silu", "swish")})
        config.require_class("ForCausalLM")
        self.epsilon = epsilon
        self.hidden_size = config.size("hidden_size")
        self.intermediate_size = inner_size or int(self.hidden_size * config.number(keys.expand))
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
        step_biases, skips = (loader.floats(f"{name}.{part}", shape.heads) for part in ("dt_bias", "D"))
        weights = MixerWeights(
            shape,
            loader.convolution(f"{name}.conv1d", channels, shape.taps, self.conv_bias),
            np.stack([decay_rates(loader, name, shape.heads), step_biases, skips]),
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


def read_gguf_mixers(metadata: Metadata, tensors: Tensors, keys: MixerKeys) -> dict[str, Any]:
    """The settings of a GGUF file's Mamba-2 blocks, but for their width."""
    return {
        keys.heads: metadata.hparam("ssm.time_step_rank", int),
        keys.groups: metadata.hparam("ssm.group_count", int),
        keys.state_size: metadata.hparam("ssm.state_size", int),
        keys.taps: metadata.hparam("ssm.conv_kernel", int),
        keys.conv_bias: any(name.endswith(".ssm_conv1d.bias") for name in tensors),
    }


def flatten_vectors(tensors: Tensors) -> Tensors:
    """A GGUF file has a row for each head in A and D, and one for each group in the norm."""
    return {
        name: replace(tensor, shape=(tensor.count,))
        if name.endswith((".ssm_a", ".ssm_d", ".ssm_norm.weight"))
        else tensor
        for name, tensor in tensors.items()
    }


def gguf_names(module: str) -> dict[str, str]:
    """Entries for `GgufMap.names`, for a layer's Mamba-2 block. A is -exp(A_log)."""
    names = {
        "in": "in_proj",
        "out": "out_proj",
        "conv1d": "conv1d",
        "norm": "norm",
        "a": "A",
        "d": "D",
        "dt.bias": "dt_bias",
    }
    return gguf_config.in_layers({f"ssm_{theirs}": f"{module}.{ours}" for theirs, ours in names.items()})
