"""OPT."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.models.blocks import Attention, Block, Embedding
from drafttree.models.config import Config
from drafttree.models.decoder import Decoder, Parts
from drafttree.models.families.fairseq import FIRST_POSITION, Blocks
from drafttree.models.loader import Loader


class Opt:
    prefix = "model."
    ignored = r"\.version$"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, {"max_position_embeddings": 2048})
        config.require({"layer_norm_elementwise_affine": (True,)})
        config.require_class("ForCausalLM")
        self.vocab_size = config.size("vocab_size")
        self.max_context = config.size("max_position_embeddings")
        self.hidden_size = config.size("hidden_size")
        self.intermediate_size = config.size("ffn_dim")
        self.embedding_size = config.size("word_embed_proj_dim", self.hidden_size)
        self.heads = config.divisor("num_attention_heads", self.hidden_size)
        self.layers = config.size("num_hidden_layers", most=2**14)
        self.activation = config.activation("activation_function")
        self.bias = bool(config.get("enable_bias", True))
        self.norm_first = bool(config.get("do_layer_norm_before", True))
        self.last_norm = self.norm_first and not config.get("_remove_final_layer_norm")
        self.tied = bool(config.get("tie_word_embeddings", True))

    def build(self, loader: Loader) -> Decoder:
        def layer(index: int) -> Sequence[Block]:
            name = f"decoder.layers.{index}"
            return blocks.attention(Attention, f"{name}.self_attn", index), blocks.mlp(name, self.intermediate_size)

        blocks = Blocks(loader, self.hidden_size, self.heads, self.activation, self.norm_first, self.bias)
        tokens, unembedding = loader.embeddings(
            ["decoder.embed_tokens"], self.vocab_size, self.embedding_size, self.tied
        )
        projects = self.embedding_size != self.hidden_size
        widening = loader.linear("decoder.project_in", self.hidden_size, self.embedding_size) if projects else None
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=self.max_context,
            embedding=Embedding(tokens, 1.0, blocks.positions("decoder", self.max_context), FIRST_POSITION, widening),
            layers=loader.layers(self.layers, layer),
            norm=blocks.norm("decoder.final_layer_norm") if self.last_norm else None,
            projection=loader.linear("decoder.project_out", self.embedding_size, self.hidden_size)
            if projects
            else None,
            unembedding=unembedding,
        )
        return Decoder(loader, parts)
