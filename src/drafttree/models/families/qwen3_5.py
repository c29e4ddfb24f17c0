"""Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet for each one of gated attention, with MLPs or experts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from drafttree.backends.ops import MixerShape, MixerWeights, Weight
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Block, Mlp, Scan, SparseMlp
from drafttree.models.config import FULL, Config
from drafttree.models.experts import read_mixture
from drafttree.models.families.llama import FIXED, Llama
from drafttree.models.families.mamba import decay_rates
from drafttree.models.loader import Loader

LINEAR = "linear_attention"
TEXT_TYPE, MTP_TYPE = "qwen3_5_text", "qwen3_5_mtp"  # A whole model, and a GGUF file with only the MTP layer.
MOE_TYPE = "qwen3_5_moe_text"
MTP_NORMS_LESS_ONE = "mtp_norms_less_one"  # The config's key for a GGUF file whose MTP norms are as in safetensors.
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
MOE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


class Qwen35(Llama):
    fixed = FIXED | {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}
    plus_one = True

    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any] = DEFAULTS) -> None:
        super().__init__(raw, defaults)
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
        rates = decay_rates(loader, name, shape.heads)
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
        return mix(loader, index), self.feed_forward(loader, index)


class Qwen35Moe(Qwen35):
    """Each MLP gives way to experts, and to a shared expert with a gate."""

    fixed = Qwen35.fixed | {"mlp_only_layers": ([],), "decoder_sparse_step": (1,)}

    def __init__(self, raw: Mapping[str, Any]) -> None:
        shared_size = Config(raw, MOE_DEFAULTS).size("shared_expert_intermediate_size")
        super().__init__({**raw, "intermediate_size": shared_size}, MOE_DEFAULTS)
        self.mixture = read_mixture(self.config, "moe_intermediate_size")

    def feed_forward(self, loader: Loader, index: int) -> Block:
        name, size = f"model.layers.{index}.mlp", self.intermediate_size
        gate, up = self.gate_and_up(loader, f"{name}.shared_expert", size)
        down = loader.linear(f"{name}.shared_expert.down_proj", self.hidden_size, size)
        return SparseMlp(
            norm=self.norm(loader, f"model.layers.{index}.post_attention_layernorm"),
            router=self.mixture.router(loader, f"{name}.gate"),
            experts=self.mixture.experts(loader, name),
            shared=Mlp(gate=gate, up=up, output=down, activation="silu"),
            shared_gate=loader.linear(f"{name}.shared_expert_gate", 1, self.hidden_size),
        )


def text_type(config: Mapping[str, Any]) -> str:
    """The type of a whole model with a GGUF file's config."""
    return MOE_TYPE if "num_local_experts" in config else TEXT_TYPE


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    hparam = metadata.hparam
    has_mtp_block = any(".nextn." in name for name in tensors)
    is_mtp_file = has_mtp_block and not any(name.startswith("blk.0.") for name in tensors)
    lacks_embedding = is_mtp_file and "token_embd.weight" not in tensors
    vocab_size = len(metadata.items("tokenizer.ggml.tokens", str)) if lacks_embedding else None
    config = gguf_config.read_config(metadata, tensors, vocab_size=vocab_size, sparse=True)
    layers = config["num_hidden_layers"] - hparam("nextn_predict_layers", int, 0)  # The MTP layer is the last block.
    recurrent = metadata.items(f"{metadata.architecture}.attention.recurrent_layers", int, max(0, layers))
    value_heads = hparam("ssm.time_step_rank", int)
    shared = next((tensor for name, tensor in tensors.items() if name.endswith(".ffn_up_shexp.weight")), None)
    return config | {
        "model_type": MTP_TYPE if is_mtp_file else text_type(config),
        "shared_expert_intermediate_size": shared and shared.shape[0],
        MTP_NORMS_LESS_ONE: not has_mtp_block,  # Ollama's own files have the layer as mtp.* instead.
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
    """Moves the blocks after the model's own under mtp.layers, where Ollama's files have them.

    attn_qkv is DeltaNet's projection, and a fused one only in attention layers. A shared expert's gate is a vector.
    """
    layers = config["num_hidden_layers"]
    rows = 2 * config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    attending = (re.fullmatch(r"blk\.(\d+)\.attn_output\.weight", name) for name in tensors)
    split = gguf_config.split_qkv(tensors, {int(match[1]): rows for match in attending if match})
    for name in [name for name in split if name.endswith(".ffn_gate_inp_shexp.weight")]:
        split[name] = replace(split[name], shape=(1, split[name].count))

    def moved(block: re.Match[str]) -> str:
        return block[0] if int(block[1]) < layers else f"mtp.layers.{int(block[1]) - layers}."

    return {
        re.sub(r"^blk\.(\d+)\.", moved, name): tensor
        for name, tensor in split.items()
        if config[MTP_NORMS_LESS_ONE] or not name.startswith("mtp.")  # If a file has both, the block counts.
    }


GGUF_NAMES = gguf_config.NAMES | gguf_config.expert_names()
GGUF_NAMES |= gguf_config.in_layers(
    {
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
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
MTP_NAMES = {
    **{
        theirs.replace("blk.{}", "mtp.layers.0"): ours.replace("model.layers.{}", "mtp.layers.0")
        for theirs, ours in GGUF_NAMES.items()
        if theirs.startswith("blk.")
    },
    "mtp.layers.0.nextn.eh_proj": "mtp.fc",
    "mtp.layers.0.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "mtp.layers.0.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "mtp.layers.0.nextn.shared_head_norm": "mtp.norm",
    "mtp.layers.0.nextn.embed_tokens": "mtp.embed_tokens",
    "mtp.layers.0.nextn.shared_head_head": "mtp.shared_head.head",
}
GGUF = dict.fromkeys(("qwen35", "qwen35moe"), GgufMap(_gguf_config, _convert, GGUF_NAMES | MTP_NAMES))
