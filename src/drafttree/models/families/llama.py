"""Llama, Mistral, Qwen2 and Qwen3."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drafttree.backends.ops import AttentionOptions, KvShape, Weight
from drafttree.formats.gguf import refuse_damaged
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import rope
from drafttree.models.blocks import Attention, Block, Embedding, Mlp
from drafttree.models.config import Config, refuse
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.loader import Loader
from drafttree.params import check_integer

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
# Keys that change the computation, with the values that we implement.
FIXED: dict[str, tuple[Any, ...]] = {
    **rope.IDLE,
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
}

GGUF_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
GGUF_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}


class GroupedHeads:
    """The sizes and projections of Llama's grouped-query attention, which other families borrow."""

    def __init__(self, config: Config) -> None:
        self.hidden_size = config.size("hidden_size")
        self.query_heads = config.size("num_attention_heads", most=2**12)
        kv_heads = config.divisor("num_key_value_heads", self.query_heads, self.query_heads)
        self.head_size = config.size("head_dim", self.hidden_size // self.query_heads, most=2**14)
        self.kv_shape = KvShape(kv_heads, self.head_size)

    def projections(self, loader: Loader, name: str, bias: bool) -> list[Weight]:
        heads = {"q_proj": self.query_heads, "k_proj": self.kv_shape.heads, "v_proj": self.kv_shape.heads}
        return [
            loader.linear(f"{name}.{part}", count * self.head_size, self.hidden_size, bias)
            for part, count in heads.items()
        ]

    def output(self, loader: Loader, name: str, bias: bool) -> Weight:
        return loader.linear(f"{name}.o_proj", self.hidden_size, self.query_heads * self.head_size, bias)


class Llama:
    prefix = ""
    ignored = "rotary_emb"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        family = raw["model_type"]
        config = Config(raw, DEFAULTS[family])
        config.require(FIXED)
        config.require_class("ForCausalLM")
        self.heads = GroupedHeads(config)
        self.hidden_size = self.heads.hidden_size
        self.intermediate_size = config.size("intermediate_size")
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings", most=2**30)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.tied = bool(config.get("tie_word_embeddings"))
        self.output_bias = bool(config.get("attention_bias")) and family in ("llama", "qwen3")
        self.qkv_bias = self.output_bias or family == "qwen2"
        self.mlp_bias = bool(config.get("mlp_bias")) and family == "llama"
        self.qk_norms = family == "qwen3"
        self.windows = _windows(config.raw, family, config.size("num_hidden_layers", most=2**14))
        self.rope = rope.read_rope(config.raw, self.heads.head_size)

    def _attention(self, loader: Loader, index: int) -> Attention:
        name = f"model.layers.{index}.self_attn"
        head_size = self.heads.head_size
        options = AttentionOptions(
            scale=head_size**-0.5,
            window=self.windows[index],
            query_norm=loader.rms_norm(f"{name}.q_norm", head_size, self.epsilon) if self.qk_norms else None,
            key_norm=loader.rms_norm(f"{name}.k_norm", head_size, self.epsilon) if self.qk_norms else None,
        )
        return Attention(
            norm=loader.rms_norm(f"model.layers.{index}.input_layernorm", self.hidden_size, self.epsilon),
            projections=self.heads.projections(loader, name, self.qkv_bias),
            output=self.heads.output(loader, name, self.output_bias),
            layer=index,
            kv_shape=self.heads.kv_shape,
            options=options,
            rope=self.rope,
        )

    def _mlp(self, loader: Loader, index: int) -> Mlp:
        name = f"model.layers.{index}"
        return Mlp(
            norm=loader.rms_norm(f"{name}.post_attention_layernorm", self.hidden_size, self.epsilon),
            gate=loader.linear(f"{name}.mlp.gate_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            up=loader.linear(f"{name}.mlp.up_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            output=loader.linear(f"{name}.mlp.down_proj", self.hidden_size, self.intermediate_size, self.mlp_bias),
            activation="silu",
        )

    def build(self, loader: Loader) -> Decoder:
        def layer(index: int) -> Sequence[Block]:
            return self._attention(loader, index), self._mlp(loader, index)

        tokens, unembedding = loader.embeddings(["model.embed_tokens"], self.vocab_size, self.hidden_size, self.tied)
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens),
            layers=loader.layers(len(self.windows), layer),
            norm=loader.rms_norm("model.norm", self.hidden_size, self.epsilon),
            unembedding=unembedding,
        )
        return Decoder(loader, parts)


def _windows(raw: dict[str, Any], family: str, layers: int) -> tuple[int, ...]:
    """The sliding window of each layer, or 0 for full attention."""
    window = raw.get("sliding_window")
    if family == "llama" and window is not None:
        refuse("sliding_window", window)
    if window is None or (family != "mistral" and not raw.get("use_sliding_window")):
        window = 0
    window = check_integer("The config's sliding_window", window, 0, 2**30)
    first = 0 if family == "mistral" else check_integer("max_window_layers", raw.get("max_window_layers", 28), 0)
    kinds = raw.get("layer_types") or ["full_attention" if i < first else "sliding_attention" for i in range(layers)]
    supported = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in supported for kind in kinds):
        refuse("layer_types", kinds, supported)
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    hparam = metadata.hparam
    config = {name: hparam(key, int) for key, name in GGUF_SIZES.items()}
    heads = config["num_attention_heads"]
    head_size = hparam("attention.key_length", int, config["hidden_size"] // max(1, heads))
    supported = {
        "expert_count": 0,
        "attention.causal": True,
        "rope.scaling.attn_factor": 1,
        "rope.dimension_count": head_size,
        "attention.value_length": head_size,
    }
    for key, value in supported.items():
        if hparam(key, float, value) != value:
            metadata.refuse(f"{metadata.architecture}.{key}")
    if "token_embd.weight" not in tensors:
        refuse_damaged(metadata.path, "it has no token_embd.weight")

    rope_parameters = {"rope_theta": hparam("rope.freq_base", float, 10000.0)}
    kind = hparam("rope.scaling.type", str, "linear")
    factor = hparam("rope.scaling.factor", float, 0)
    if kind != "none":
        rope_parameters.update(rope_type=kind, factor=factor or hparam("rope.scale_linear", float, 0) or 1)
    divisors = tensors.pop("rope_freqs.weight", None)  # Llama 3's scaling, as a divisor for each frequency.
    return config | {
        "model_type": metadata.architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": hparam("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "rms_norm_eps": hparam("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope_parameters,
        # A tensor of the wrong size is passed on unread, for `read_rope` to refuse.
        "rope_divisors": divisors.floats().tolist() if divisors and divisors.count == head_size // 2 else divisors,
    }


def _split_qkv(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Replaces each fused attn_qkv weight or bias with its three parts, which lie one below the other."""
    query_rows = config["num_attention_heads"] * config["head_dim"]
    key_rows = config["num_key_value_heads"] * config["head_dim"]
    parts = {"attn_q": (0, query_rows), "attn_k": (query_rows, key_rows), "attn_v": (query_rows + key_rows, key_rows)}
    rows = query_rows + 2 * key_rows
    split = {}
    for name, tensor in tensors.items():
        if ".attn_qkv." not in name:
            split[name] = tensor
            continue
        if tensor.shape[0] != rows:
            refuse_damaged(tensor.path, f"its {name} has {tensor.shape[0]} rows, and its heads need {rows}")
        for module, (start, count) in parts.items():
            part = name.replace("attn_qkv", module)
            if part in tensors:
                refuse_damaged(tensor.path, f"it has both {name} and {part}")
            split[part] = tensor.rows(start, count)
    return split


def _split_and_unpermute(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Llama's files also order the rows of Q and K so that RoPE's pairs are neighbours. Ours are half a head apart."""
    return {
        name: replace(tensor, paired_rows=config["head_dim"]) if re.search(r"\.attn_[qk]\.", name) else tensor
        for name, tensor in _split_qkv(tensors, config).items()
    }


GGUF = {
    "llama": GgufMap(_gguf_config, _split_and_unpermute, GGUF_NAMES),  # Mistral's files say llama too.
    "qwen2": GgufMap(_gguf_config, _split_qkv, GGUF_NAMES),
    "qwen3": GgufMap(_gguf_config, _split_qkv, GGUF_NAMES),
}
