"""Qwen3.5, 3.6 and 3.8, dense: three layers of Gated DeltaNet for each one of gated attention."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from drafttree.backends.ops import MixerShape, MixerWeights, Weight
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Block, Scan
from drafttree.models.config import FULL
from drafttree.models.families.llama import FIXED, Llama
from drafttree.models.loader import Loader

LINEAR = "linear_attention"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


class Qwen35(Llama):
    fixed = FIXED | {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}
    plus_one = True

    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, DEFAULTS)
        self.qk_norms = True
        config = self.config
        value_heads = config.size("linear_num_value_heads", most=2**12)
        self.mixer_shape = MixerShape(
            value_heads,
            config.size("linear_value_head_dim", most=2**12),
            groups=config.divisor("linear_num_key_heads", value_heads),
            state_size=config.size("linear_key_head_dim", most=2**12),
            taps=config.size("linear_conv_kernel_dim", most=16),
            kind="deltanet",
            interleaved=bool(config.get("value_heads_interleaved")),
        )

    def read_layer_types(self) -> list[str]:
        interval = self.config.size("full_attention_interval")
        return self.config.layer_types((LINEAR, FULL), lambda index: LINEAR if (index + 1) % interval else FULL)

    def projections(self, loader: Loader, name: str) -> list[Weight]:
        """To queries, keys, values and the output's gate."""
        heads, size, bias = self.heads, self.heads.head_size, self.qkv_bias
        queries, gate = loader.halves_of_heads(f"{name}.q_proj", heads.query_heads, size, self.hidden_size, bias)
        return [queries, *heads.projections(loader, name, bias, ("k_proj", "v_proj")), gate]

    def attention(self, loader: Loader, index: int) -> Attention:
        block = super().attention(loader, index)
        return replace(block, projections=block.projections[:3], gate=block.projections[3])

    def _deltanet(self, loader: Loader, index: int) -> Scan:
        name, shape = f"model.layers.{index}.linear_attn", self.mixer_shape
        inner = shape.heads * shape.head_size
        channels = inner + 2 * shape.groups * shape.state_size
        rates = (
            loader.floats(f"{name}.A", shape.heads)
            if loader.is_gguf
            else -np.exp(loader.floats(f"{name}.A_log", shape.heads))
        )
        weights = MixerWeights(
            shape,
            loader.convolution(f"{name}.conv1d", channels, shape.taps, bias=False),
            np.stack([rates, loader.floats(f"{name}.dt_bias", shape.heads), np.zeros_like(rates)]),
            np.tile(loader.floats(f"{name}.norm.weight", shape.head_size), shape.heads),
            self.epsilon,
        )
        outputs = {"z": inner, "qkv": channels, "a": shape.heads, "b": shape.heads}
        return Scan(
            norm=self.norm(loader, f"model.layers.{index}.input_layernorm"),
            projections=[
                loader.linear(f"{name}.in_proj_{part}", size, self.hidden_size) for part, size in outputs.items()
            ],
            mixer=loader.ops.mixer(weights),
            output=loader.linear(f"{name}.out_proj", self.hidden_size, inner),
            layer=self.kinds[:index].count(LINEAR),
        )

    def layer(self, loader: Loader, index: int) -> Sequence[Block]:
        mix = self._deltanet if self.kinds[index] == LINEAR else self.attention
        return mix(loader, index), self.mlp(loader, index)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    hparam = metadata.hparam
    config = gguf_config.read_config(metadata, tensors)
    layers = config["num_hidden_layers"] - hparam("nextn_predict_layers", int, 0)  # The MTP layer is the last block.
    recurrent = metadata.items(f"{metadata.architecture}.attention.recurrent_layers", int, max(0, layers))
    value_heads = hparam("ssm.time_step_rank", int)
    return config | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": [LINEAR if flag else FULL for flag in recurrent],
        "full_attention_interval": hparam("full_attention_interval", int, 4),
        "linear_conv_kernel_dim": hparam("ssm.conv_kernel", int),
        "linear_key_head_dim": hparam("ssm.state_size", int),
        "linear_value_head_dim": hparam("ssm.inner_size", int) // max(1, value_heads),
        "linear_num_key_heads": hparam("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        # The converter reorders value heads, and with them columns across quantized blocks, which cannot be undone.
        "value_heads_interleaved": hparam("ssm.v_head_reordered", bool, True),
    }


def _convert(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Leaves out the MTP layer. attn_qkv is DeltaNet's projection, and a fused one only in attention layers."""
    layers = range(config["num_hidden_layers"])
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if not (match := re.match(r"blk\.(\d+)\.", name)) or int(match[1]) in layers
    }
    rows = 2 * config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    return gguf_config.split_qkv(kept, {layer: rows for layer in layers if f"blk.{layer}.attn_output.weight" in kept})


GGUF_NAMES = gguf_config.NAMES | gguf_config.in_layers(
    {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A",  # -exp(A_log)
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_dt": "linear_attn.dt_bias",  # In Ollama's own files.
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
)
GGUF = {"qwen35": GgufMap(_gguf_config, _convert, GGUF_NAMES)}
