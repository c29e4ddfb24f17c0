"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.backends.ops import AttentionOptions, KvShape, Norm, Weight
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Block, Embedding, Mlp
from drafttree.models.config import FULL, SLIDING, Config, refuse
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.loader import Loader
from drafttree.models.rope import Rope, read_rope
from drafttree.params import check_integer

# The tensors of a multimodal checkpoint that are no part of its text model, and buffers.
NOT_TEXT = (
    r"^(model\.)?(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|vision_embedder|mtp)\."
    r"|rotary_emb"
)

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
# Keys that change the computation, with the values that we implement.
FIXED: dict[str, tuple[Any, ...]] = {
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

    def projections(
        self, loader: Loader, name: str, bias: bool, parts: Sequence[str] = ("q_proj", "k_proj", "v_proj")
    ) -> list[Weight]:
        heads = {"q_proj": self.query_heads, "k_proj": self.kv_shape.heads, "v_proj": self.kv_shape.heads}
        return [loader.linear(f"{name}.{part}", heads[part] * self.head_size, self.hidden_size, bias) for part in parts]

    def output(self, loader: Loader, name: str, bias: bool) -> Weight:
        return loader.linear(f"{name}.o_proj", self.hidden_size, self.query_heads * self.head_size, bias)


class Llama:
    """Its relatives subclass it, and replace the parts in which they differ."""

    prefix = ""
    ignored = NOT_TEXT
    fixed = FIXED
    plus_one = False  # Whether RMS norms multiply by 1 + weight.
    final_norm = "model.norm"

    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        family = raw["model_type"]
        self.config = config = Config(raw, DEFAULTS[family] if defaults is None else defaults)
        config.require(self.fixed)
        config.require_class("ForCausalLM")
        self.heads = GroupedHeads(config)
        self.hidden_size = self.heads.hidden_size
        self.intermediate_size = config.size("intermediate_size")
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings", most=2**30)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.tied = bool(config.get("tie_word_embeddings"))
        self.output_bias = bool(config.get("attention_bias")) and family not in ("mistral", "qwen2")
        self.qkv_bias = self.output_bias or family == "qwen2"
        self.mlp_bias = bool(config.get("mlp_bias")) and family not in ("mistral", "qwen2", "qwen3")
        self.qk_norms = family == "qwen3"
        self.kinds = self.read_layer_types()
        self.window = self.read_window()
        self.ropes = self.read_ropes()

    def read_layer_types(self) -> list[str]:
        config = self.config
        if config.raw["model_type"] not in ("qwen2", "qwen3"):
            return config.layer_types((FULL, SLIDING), lambda _: SLIDING)
        first = check_integer("max_window_layers", config.get("max_window_layers", 28), 0)
        return config.layer_types((FULL, SLIDING), lambda index: FULL if index < first else SLIDING)

    def read_window(self) -> int:
        """The window of the sliding layers. With 0, they too see the whole text."""
        family, window = self.config.raw["model_type"], self.config.get("sliding_window")
        if family == "llama" and window is not None:
            refuse("sliding_window", window)
        if family in ("qwen2", "qwen3", "qwen3_moe", "smollm3") and not self.config.get("use_sliding_window"):
            return 0
        return check_integer("The config's sliding_window", window or 0, 0, 2**30)

    def read_ropes(self) -> Sequence[Rope | None]:
        """One for each layer."""
        return [read_rope(self.config.raw, self.heads.head_size)] * len(self.kinds)

    def norm(self, loader: Loader, name: str, size: int | None = None) -> Norm:
        return loader.rms_norm(name, size or self.hidden_size, self.epsilon, plus_one=self.plus_one)

    def projections(self, loader: Loader, name: str) -> list[Weight]:
        return self.heads.projections(loader, name, self.qkv_bias)

    def options(self, loader: Loader, index: int) -> AttentionOptions:
        name = f"model.layers.{index}.self_attn"
        head_size = self.heads.head_size
        return AttentionOptions(
            scale=head_size**-0.5,
            window=self.window if self.kinds[index] == SLIDING else 0,
            query_norm=self.norm(loader, f"{name}.q_norm", head_size) if self.qk_norms else None,
            key_norm=self.norm(loader, f"{name}.k_norm", head_size) if self.qk_norms else None,
        )

    def attention(self, loader: Loader, index: int) -> Attention:
        name = f"model.layers.{index}"
        return Attention(
            norm=self.norm(loader, f"{name}.input_layernorm"),
            projections=self.projections(loader, f"{name}.self_attn"),
            output=self.heads.output(loader, f"{name}.self_attn", self.output_bias),
            layer=index,
            kv_shape=self.heads.kv_shape,
            options=self.options(loader, index),
            rope=self.ropes[index],
        )

    def gate_and_up(self, loader: Loader, name: str, size: int) -> list[Weight]:
        return [
            loader.linear(f"{name}.{part}", size, self.hidden_size, self.mlp_bias) for part in ("gate_proj", "up_proj")
        ]

    def mlp(self, loader: Loader, index: int, norm: str = "post_attention_layernorm", size: int | None = None) -> Mlp:
        name, size = f"model.layers.{index}", size or self.intermediate_size
        gate, up = self.gate_and_up(loader, f"{name}.mlp", size)
        return Mlp(
            norm=self.norm(loader, f"{name}.{norm}"),
            gate=gate,
            up=up,
            output=loader.linear(f"{name}.mlp.down_proj", self.hidden_size, size, self.mlp_bias),
            activation="silu",
        )

    def feed_forward(self, loader: Loader, index: int) -> Block:
        """A layer's second block: an MLP, or experts."""
        return self.mlp(loader, index)

    def layer(self, loader: Loader, index: int) -> Sequence[Block]:
        return self.attention(loader, index), self.feed_forward(loader, index)

    def parts(self, loader: Loader) -> Parts:
        tokens, unembedding = loader.embeddings(["model.embed_tokens"], self.vocab_size, self.hidden_size, self.tied)
        return Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens),
            layers=loader.layers(len(self.kinds), lambda index: self.layer(loader, index)),
            norm=self.norm(loader, self.final_norm),
            unembedding=unembedding,
        )

    def build(self, loader: Loader) -> Decoder:
        return Decoder(loader, self.parts(loader))


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """The files of Mistral and Mixtral say llama too."""
    config = gguf_config.read_permuted_config(metadata, tensors, sparse=True)
    return config | {"model_type": "mixtral"} if "num_local_experts" in config else config


GGUF = {
    "llama": GgufMap(_gguf_config, gguf_config.split_and_unpermute, gguf_config.NAMES | gguf_config.expert_names()),
    "qwen2": GgufMap(gguf_config.read_config, gguf_config.split_even_qkv, gguf_config.NAMES),
    "qwen3": GgufMap(gguf_config.read_config, gguf_config.split_even_qkv, gguf_config.NAMES),
}
