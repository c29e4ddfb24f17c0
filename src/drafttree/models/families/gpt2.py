"""GPT-2."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.backends.ops import AttentionOptions, KvShape
from drafttree.models.blocks import Attention, Block, Embedding, Mlp
from drafttree.models.config import Config
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.loader import Loader

DEFAULTS = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}


class Gpt2:
    prefix = "transformer."
    ignored = r"\.attn\.(masked_)?bias$"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, {**DEFAULTS, "activation_function": "gelu_new"})
        config.require({"add_cross_attention": (False,)})
        config.require_class("LMHeadModel")
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("n_positions")
        self.hidden_size = config.size("n_embd")
        self.layers = config.size("n_layer", most=2**14)
        heads = config.divisor("n_head", self.hidden_size)
        self.kv_shape = KvShape(heads, self.hidden_size // heads)
        self.intermediate_size = config.size("n_inner", 4 * self.hidden_size)
        self.activation = config.activation("activation_function")
        self.epsilon = config.number("layer_norm_epsilon", 1e-5)
        self.tied = bool(config.get("tie_word_embeddings", True))
        self.score_scale = self.kv_shape.head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0
        self.scales_by_layer = bool(config.get("scale_attn_by_inverse_layer_idx"))

    def _layer(self, loader: Loader, index: int) -> Sequence[Block]:
        name = f"h.{index}"
        hidden_size = self.hidden_size
        score_scale = self.score_scale / (index + 1) if self.scales_by_layer else self.score_scale
        attention = Attention(
            norm=loader.layer_norm(f"{name}.ln_1", hidden_size, self.epsilon),
            projections=loader.linears(
                f"{name}.attn.c_attn", [hidden_size] * 3, hidden_size, bias=True, transposed=True
            ),
            output=loader.linear(f"{name}.attn.c_proj", hidden_size, hidden_size, bias=True, transposed=True),
            layer=index,
            kv_shape=self.kv_shape,
            options=AttentionOptions(score_scale),
        )
        mlp = Mlp(
            norm=loader.layer_norm(f"{name}.ln_2", hidden_size, self.epsilon),
            up=loader.linear(f"{name}.mlp.c_fc", self.intermediate_size, hidden_size, bias=True, transposed=True),
            output=loader.linear(f"{name}.mlp.c_proj", hidden_size, self.intermediate_size, bias=True, transposed=True),
            activation=self.activation,
        )
        return attention, mlp

    def build(self, loader: Loader) -> Decoder:
        tokens, unembedding = loader.embeddings(["wte"], self.vocab_size, self.hidden_size, self.tied)
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens, positions=loader.linear("wpe", self.max_context, self.hidden_size)),
            layers=loader.layers(self.layers, lambda index: self._layer(loader, index)),
            norm=loader.layer_norm("ln_f", self.hidden_size, self.epsilon),
            unembedding=unembedding,
        )
        return Decoder(loader, parts)
