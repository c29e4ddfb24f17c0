"""BART."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.models.blocks import Attention, Block, CrossAttention, Embedding, EncoderAttention
from drafttree.models.config import Config
from drafttree.models.decoder import Parts
from drafttree.models.encoder_decoder import Encoder, EncoderDecoder
from drafttree.models.families.fairseq import FIRST_POSITION, Blocks
from drafttree.models.loader import Loader
from drafttree.models.stack import Layers

SIDES = ("encoder", "decoder")


class Bart:
    prefix = "model."
    ignored = r"\.version$"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, {"max_position_embeddings": 1024, "activation_function": "gelu"})
        if raw.get("architectures") != ["BartModel"]:  # As bart-base and bart-large call themselves.
            config.require_class("ForConditionalGeneration")
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings")
        self.hidden_size = config.size("d_model")
        self.heads = config.divisor("decoder_attention_heads", self.hidden_size)
        config.require({"encoder_attention_heads": (self.heads,)})
        self.layers = {side: config.size(f"{side}_layers", most=2**14) for side in SIDES}
        self.intermediate_size = {side: config.size(f"{side}_ffn_dim") for side in SIDES}
        self.activation = config.activation("activation_function")
        self.tied = bool(config.get("tie_word_embeddings", True))
        self.scale = self.hidden_size**0.5 if config.get("scale_embedding") else 1.0

    def build(self, loader: Loader) -> EncoderDecoder:
        def embedding(side: str) -> Embedding:
            positions = blocks.positions(side, self.max_context)
            norm = blocks.norm(f"{side}.layernorm_embedding")
            return Embedding(tokens, self.scale, positions, FIRST_POSITION, norm=norm)

        def encoder_layer(index: int) -> Sequence[Block]:
            name = f"encoder.layers.{index}"
            attention = blocks.attention(EncoderAttention, f"{name}.self_attn", 0)
            return attention, blocks.mlp(name, self.intermediate_size["encoder"])

        def decoder_layer(index: int) -> Sequence[Block]:
            name = f"decoder.layers.{index}"
            return (
                blocks.attention(Attention, f"{name}.self_attn", index),
                blocks.attention(CrossAttention, f"{name}.encoder_attn", index, "q"),
                blocks.mlp(name, self.intermediate_size["decoder"]),
            )

        blocks = Blocks(loader, self.hidden_size, self.heads, self.activation, norm_first=False)
        names = ["shared", *(f"{side}.embed_tokens" for side in SIDES)]
        tokens, unembedding = loader.embeddings(
            names, self.vocab_size, self.hidden_size, self.tied, "final_logits_bias"
        )
        encoder = Encoder(
            embedding=embedding("encoder"),
            layers=Layers(loader.layers(self.layers["encoder"], encoder_layer)),
            norm=None,
            projections=[
                blocks.projections(f"decoder.layers.{i}.encoder_attn", "kv") for i in range(self.layers["decoder"])
            ],
            hidden_size=self.hidden_size,
        )
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=embedding("decoder"),
            layers=loader.layers(self.layers["decoder"], decoder_layer),
            norm=None,
            unembedding=unembedding,
        )
        return EncoderDecoder(loader, parts, encoder)
