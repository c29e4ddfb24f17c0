"""Llama, Mistral, Qwen2 and Qwen3: one decoder, varied by its config."""

import time
from collections.abc import Sequence
from typing import cast

import numpy as np

from drafttree.backends.ops import PAGE_TOKENS, Matrix, Ops, Row, Span, Weight
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.base import Feed, State, chain, split_rows
from drafttree.models.config import LlamaConfig, parse_config
from drafttree.models.loader import Loader
from drafttree.models.paged import PagedCache, PagedState, pages_for

PROBE_BYTES = 32 << 20  # Enough weights to time, in about a millisecond.


class Layer:
    def __init__(self, loader: Loader, config: LlamaConfig, index: int) -> None:
        def linear(block: str, name: str, outputs: int, inputs: int) -> Weight:
            return loader.linear(f"{prefix}.{block}.{name}", outputs, inputs, name in config.biased)

        prefix, hidden, inner = f"model.layers.{index}", config.hidden_size, config.intermediate_size
        widths = {"q_proj": config.heads, "k_proj": config.kv_heads, "v_proj": config.kv_heads}
        self.index = index
        self.window = config.windows[index]
        self.attention_norm = loader.norm(f"{prefix}.input_layernorm", hidden, config.epsilon)
        self.qkv = [linear("self_attn", name, heads * config.head_size, hidden) for name, heads in widths.items()]
        self.head_norms = [
            loader.norm(f"{prefix}.self_attn.{name}", config.head_size, config.epsilon) if config.head_norms else None
            for name in ("q_norm", "k_norm")
        ]
        self.output = linear("self_attn", "o_proj", hidden, config.heads * config.head_size)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm", hidden, config.epsilon)
        self.gate = linear("mlp", "gate_proj", inner, hidden)
        self.up = linear("mlp", "up_proj", inner, hidden)
        self.down = linear("mlp", "down_proj", hidden, inner)


class Llama:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, format: str | None = None) -> None:
        self.ops = ops
        self.config = config = parse_config(checkpoint.config)
        self.vocab_size, self.max_context = config.vocab_size, config.max_context

        loader = Loader(checkpoint, ops, format)
        self.embedding = self.head = loader.linear("model.embed_tokens", config.vocab_size, config.hidden_size)
        embedding_bytes, embedding = loader.loaded_bytes, checkpoint.tensors["model.embed_tokens.weight"]
        head = checkpoint.tensors.get("lm_head.weight")
        if config.tied and (head is None or np.array_equal(head.raw(), embedding.raw())):
            loader.unused.pop("lm_head.weight", None)
        else:
            self.head = loader.linear("lm_head", config.vocab_size, config.hidden_size)
        self.layers = [Layer(loader, config, index) for index in range(len(config.windows))]
        self.norm = loader.norm("model.norm", config.hidden_size, config.epsilon)
        loader.finish()
        self.pass_bytes = loader.loaded_bytes - (0 if self.head is self.embedding else embedding_bytes)
        self.pass_weights = sum(tensor.count for tensor in checkpoint.tensors.values()) - embedding.count * bool(head)
        self._layer_bytes = (self.pass_bytes - embedding_bytes) / len(self.layers)
        self._probed_layers = 0

        half = format is not None or embedding.dtype != "f32"
        self.cache = PagedCache(ops, ops.cache(len(self.layers), config.kv_heads, config.head_size, half))
        self.token_bytes: int = self.cache.store.page_bytes // PAGE_TOKENS

    def forward(self, feeds: Sequence[Feed]) -> list[list[Row]]:
        return split_rows(self.ops.linear(self.hidden(feeds), self.head, self.norm), [feed.scored for feed in feeds])

    def hidden(self, feeds: Sequence[Feed]) -> Matrix:
        spans = [self.cache.extend(cast(PagedState, feed.state), feed.tokens, feed.parents) for feed in feeds]
        tokens: list[int] = []
        scored: list[int] = []
        for feed in feeds:
            tokens += feed.tokens
            scored += range(len(tokens) - feed.scored, len(tokens))
        return self._run(self.layers, tokens, spans, scored)

    def _run(
        self, layers: Sequence[Layer], tokens: Sequence[int], spans: Sequence[Span], kept: Sequence[int]
    ) -> Matrix:
        ops, store, scale = self.ops, self.cache.store, self.config.head_size**-0.5
        layout = ops.layout(spans)
        rotation = ops.rotation(layout, self.config.frequencies)
        x = ops.embed(self.embedding, tokens)
        for layer in layers:
            q, k, v = ops.linears(x, layer.qkv, layer.attention_norm)
            mixed = ops.attend(q, k, v, rotation, store, layout, layer.index, scale, layer.window, *layer.head_norms)
            if layer is layers[-1] and len(kept) < len(tokens):  # The other rows have left their keys and values.
                x, mixed = ops.take(x, kept), ops.take(mixed, kept)
            x = ops.linear(mixed, layer.output, residual=x)
            x = ops.linear(ops.gated(x, layer.gate, layer.up, layer.mlp_norm), layer.down, residual=x)
        return x

    def open(self, text: Sequence[int] = ()) -> State:
        return self.cache.open(text)

    def commit(self, state: State, path: Sequence[int]) -> None:
        self.cache.commit(cast(PagedState, state), path)

    def free(self, state: State) -> None:
        self.cache.free(cast(PagedState, state))

    def probe(self, rows: int, context: int) -> float:
        """Each call times the next few layers, so that their weights come from memory as in a real pass."""
        count = min(len(self.layers), int(PROBE_BYTES // self._layer_bytes) + 1)
        layers = [self.layers[(self._probed_layers + i) % len(self.layers)] for i in range(count)]
        self._probed_layers += count
        state = self.cache.open()
        page = self.cache.extend(state, [0], [-1]).pages  # One page stands in for the whole context.
        span = Span(page * pages_for(context + rows), context, list(chain(rows)), rows)
        start = time.perf_counter()
        self.ops.to_numpy(self._run(layers, [0] * rows, [span], range(rows)))
        seconds = time.perf_counter() - start
        self.free(state)
        return seconds * self.pass_bytes / (count * self._layer_bytes)
