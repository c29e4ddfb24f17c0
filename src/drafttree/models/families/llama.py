"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.backends.ops import Weight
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
    """Llama's attention, which other families borrow."""

    def __init__(self, config: Config) -> None:
        self.hidden_size, self.heads = config.size("hidden_size"), config.size("num_attention_heads", most=2**12)
        self.kv_heads = config.divisor("num_key_value_heads", self.heads, self.heads)
        self.size = config.size("head_dim", self.hidden_size // self.heads, most=2**14)

    def load(self, loader: Loader, name: str, bias: bool, output_bias: bool) -> dict[str, Any]:
        head_counts = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return {
            "projections": [
                loader.linear(f"{name}.{part}", n * self.size, self.hidden_size, bias)
                for part, n in head_counts.items()
            ],
            "output": loader.linear(f"{name}.o_proj", self.hidden_size, self.heads * self.size, output_bias),
        }


class Llama:
    prefix, ignored = "", "rotary_emb"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        family = raw["model_type"]
        config = Config(raw, DEFAULTS[family])
        config.require(FIXED)
        config.require_class("ForCausalLM")
        self.heads, self.intermediate_size = GroupedHeads(config), config.size("intermediate_size")
        self.vocab_size, self.max_context = (
            config.size("vocab_size"),
            config.size("max_position_embeddings", most=2**30),
        )
        self.epsilon, self.tied = config.number("rms_norm_eps", 1e-6), bool(config.get("tie_word_embeddings"))
        self.output_bias = bool(config.get("attention_bias")) and family in ("llama", "qwen3")
        self.bias, self.mlp_bias = (
            self.output_bias or family == "qwen2",
            bool(config.get("mlp_bias")) and family == "llama",
        )
        self.head_norms = family == "qwen3"
        self.windows = _windows(config.raw, family, config.size("num_hidden_layers", most=2**14))
        self.frequencies = rope.read_frequencies(config.raw, self.heads.size)

    def _layer(self, loader: Loader, index: int) -> Sequence[Block]:
        def linear(name: str, outputs: int, inputs: int) -> Weight:
            return loader.linear(f"{prefix}.mlp.{name}", outputs, inputs, self.mlp_bias)

        prefix, hidden_size, size = f"model.layers.{index}", self.heads.hidden_size, self.heads.size
        attention = Attention(
            norm=loader.rms_norm(f"{prefix}.input_layernorm", hidden_size, self.epsilon),
            **self.heads.load(loader, f"{prefix}.self_attn", self.bias, self.output_bias),
            layer=index,
            score_scale=size**-0.5,
            window=self.windows[index],
            head_norms=[
                loader.rms_norm(f"{prefix}.self_attn.{name}", size, self.epsilon) if self.head_norms else None
                for name in ("q_norm", "k_norm")
            ],
        )
        mlp = Mlp(
            norm=loader.rms_norm(f"{prefix}.post_attention_layernorm", hidden_size, self.epsilon),
            gate=linear("gate_proj", self.intermediate_size, hidden_size),
            up=linear("up_proj", self.intermediate_size, hidden_size),
            output=linear("down_proj", hidden_size, self.intermediate_size),
            activation="silu",
        )
        return attention, mlp

    def build(self, loader: Loader) -> Decoder:
        tokens, unembedding = loader.embeddings(
            ["model.embed_tokens"], self.vocab_size, self.heads.hidden_size, self.tied
        )
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens),
            layers=loader.layers(len(self.windows), lambda index: self._layer(loader, index)),
            norm=loader.rms_norm("model.norm", self.heads.hidden_size, self.epsilon),
            unembedding=unembedding,
            kv_heads=self.heads.kv_heads,
            head_size=self.heads.size,
            frequencies=self.frequencies,
        )
        return Decoder(loader, parts)


def _windows(raw: dict[str, Any], family: str, layers: int) -> tuple[int, ...]:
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
