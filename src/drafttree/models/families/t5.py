"""T5 and Flan-T5."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from drafttree.backends.ops import Activation, AttentionOptions, KvShape, Matrix, Weight
from drafttree.errors import DrafttreeError
from drafttree.models.blocks import Attention, Block, CrossAttention, Embedding, EncoderAttention, Mlp
from drafttree.models.config import Config, refuse
from drafttree.models.decoder import Parts
from drafttree.models.encoder_decoder import Encoder, EncoderDecoder
from drafttree.models.loader import Loader
from drafttree.models.stack import Layers

MAX_TOKENS = 8192  # The longest source, and the longest answer. Relative positions themselves set no limit.
MLPS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gelu_tanh", "gated-silu": "silu"}


class T5:
    prefix = ""
    ignored = r"EncDecAttention\.relative_attention_bias"

    def __init__(self, raw: Mapping[str, Any]) -> None:
        config = Config(raw, {})
        if raw.get("architectures") != ["T5WithLMHeadModel"]:  # The class's name in old checkpoints.
            config.require_class("ForConditionalGeneration")
        config.require({"feed_forward_proj": tuple(MLPS)})
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = config.size("d_model")
        self.intermediate_size = config.size("d_ff")
        self.heads = config.size("num_heads", most=2**12)
        self.head_size = config.size("d_kv", most=2**12)
        self.encoder_layers = config.size("num_layers", most=2**14)
        self.decoder_layers = config.size("num_decoder_layers", self.encoder_layers, most=2**14)
        self.buckets = config.size("relative_attention_num_buckets", 32, most=2**12)
        self.max_distance = config.size("relative_attention_max_distance", 128, most=2**16)
        if not 2 <= self.buckets // 2 < self.max_distance:
            refuse("relative_attention_num_buckets", self.buckets, [f"4 to {2 * self.max_distance - 1}"])
        self.mlp = config.get("feed_forward_proj", "relu")
        self.epsilon = config.number("layer_norm_epsilon", 1e-6)
        self.activation = config.activation("dense_act_fn") if config.get("dense_act_fn") else MLPS[self.mlp]
        scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        self.output_scale = self.hidden_size**-0.5 if scaled else 1.0

    def _bias(self, loader: Loader, side: str) -> Matrix:
        """The bias by relative position, [heads, 2 * max_distance + 1], with T5's buckets looked up in advance.

        Near distances have a bucket each, and far ones are grouped by their logarithm. The encoder looks both ways, so
        it has half of the buckets for each direction.
        """
        offsets = np.arange(-self.max_distance, self.max_distance + 1)  # The key's position minus the query's.
        bidirectional = side == "encoder"
        count = self.buckets // 2 if bidirectional else self.buckets
        distances = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
        exact = count // 2
        logs = np.log(np.maximum(distances, 1) / exact) / math.log(self.max_distance / exact)
        far = np.minimum(exact + (logs * (count - exact) + 1e-6).astype(int), count - 1)
        buckets = np.where(distances < exact, distances, far)
        if bidirectional:
            buckets[offsets > 0] += count
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return loader.ops.from_numpy(np.ascontiguousarray(loader.floats(name, self.buckets, self.heads)[buckets].T))

    def _projections(self, loader: Loader, name: str, parts: str) -> list[Weight]:
        return [loader.linear(f"{name}.{part}", self.heads * self.head_size, self.hidden_size) for part in parts]

    def _attention(
        self, loader: Loader, kind: type[Attention], name: str, layer: int, bias: Matrix | None
    ) -> Attention:
        module = f"{name}.EncDecAttention" if kind is CrossAttention else f"{name}.SelfAttention"
        parts = "q" if kind is CrossAttention else "qkv"
        return kind(
            norm=loader.rms_norm(f"{name}.layer_norm", self.hidden_size, self.epsilon),
            projections=self._projections(loader, module, parts),
            output=loader.linear(f"{module}.o", self.hidden_size, self.heads * self.head_size),
            layer=layer,
            kv_shape=KvShape(self.heads, self.head_size),
            options=AttentionOptions(scale=1.0, bias=bias),
        )

    def _mlp(self, loader: Loader, name: str) -> Mlp:
        module = f"{name}.DenseReluDense"
        gated = self.mlp.startswith("gated")
        return Mlp(
            norm=loader.rms_norm(f"{name}.layer_norm", self.hidden_size, self.epsilon),
            gate=loader.linear(f"{module}.wi_0", self.intermediate_size, self.hidden_size) if gated else None,
            up=loader.linear(f"{module}.wi_1" if gated else f"{module}.wi", self.intermediate_size, self.hidden_size),
            output=loader.linear(f"{module}.wo", self.hidden_size, self.intermediate_size),
            activation=self.activation,
        )

    def build(self, loader: Loader) -> EncoderDecoder:
        def encoder_layer(index: int) -> Sequence[Block]:
            name = f"encoder.block.{index}.layer"
            attention = self._attention(loader, EncoderAttention, f"{name}.0", 0, encoder_bias)
            return attention, self._mlp(loader, f"{name}.1")

        def decoder_layer(index: int) -> Sequence[Block]:
            name = f"decoder.block.{index}.layer"
            return (
                self._attention(loader, Attention, f"{name}.0", index, decoder_bias),
                self._attention(loader, CrossAttention, f"{name}.1", index, None),
                self._mlp(loader, f"{name}.2"),
            )

        if loader.ops.remote and any(tensor.dtype == "f16" for tensor in loader.unused.values()):
            raise DrafttreeError("T5's activations overflow fp16 on a GPU; use an fp32 or bf16 checkpoint, or the CPU.")
        names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"]
        tokens, unembedding = loader.embeddings(names, self.vocab_size, self.hidden_size, tied=True)
        encoder_bias = self._bias(loader, "encoder")
        decoder_bias = self._bias(loader, "decoder")
        crossings = [f"decoder.block.{index}.layer.1.EncDecAttention" for index in range(self.decoder_layers)]
        encoder = Encoder(
            embedding=Embedding(tokens),
            layers=Layers(loader.layers(self.encoder_layers, encoder_layer)),
            norm=loader.rms_norm("encoder.final_layer_norm", self.hidden_size, self.epsilon),
            projections=[self._projections(loader, name, "kv") for name in crossings],
            hidden_size=self.hidden_size,
        )
        parts = Parts(
            vocab_size=self.vocab_size,
            max_context=MAX_TOKENS,
            embedding=Embedding(tokens),
            layers=loader.layers(self.decoder_layers, decoder_layer),
            norm=loader.rms_norm("decoder.final_layer_norm", self.hidden_size, self.epsilon, self.output_scale),
            unembedding=unembedding,
        )
        return EncoderDecoder(loader, parts, encoder)
