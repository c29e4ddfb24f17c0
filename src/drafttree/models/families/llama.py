"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.backends.ops import AttentionOptions, KvShape, Weight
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
