"""Random DFlash, DSpark and DFlash 2 heads: their formulas in plain torch, and their files in each format."""

import json
from dataclasses import dataclass

import torch
from gguf_files import save_gguf
from safetensors.torch import save_file
from tiny import FULL, SHAPE, SLIDING, VOCABULARY, reference_model

HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE = SHAPE["hidden_size"], 40, 4, 2, 8
MASK, THETA, EPSILON = 7, 300.0, 1e-5
RANK, TOP_K, KERNEL, GROUP = 10, 12, 3, 4
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
    "markov_head.": "",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "layers.": "blk.",
}


@dataclass(frozen=True)
class Design:
    kind: str = "dflash"  # Or "dspark", or "dflash2".
    taps: tuple[int, ...] = (1, 2)  # The target's layers whose inputs it reads.
    block: int = 5
    from_anchor: bool = False
    windows: tuple[int, ...] = (0, 0)  # By layer, counting the anchor.
    causal: tuple[bool, ...] = (False, False)
    tables: str = ""  # "copies" of the target's, with a trained mask; its "own"; or a "reduced" output head.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    softcap: float = 0.0
    interleaved: bool = False


class Head:
    def __init__(self, design, target_folder):
        self.design = design
        self.target = reference_model(target_folder).requires_grad_(False)
        self._read = {}  # The target's streams, by text.
        torch.manual_seed(3)
        self.ids = torch.randperm(VOCABULARY)[:150] if design.tables == "reduced" else torch.arange(VOCABULARY)
        self.weights = {
            name: torch.randn(shape) * 0.2 + ("norm" in name or "base_kernel" in name)
            for name, shape in self._shapes().items()
        }
        if design.kind == "dspark":
            self.weights["confidence_head.proj.bias"] = torch.ones(1)
        if design.tables == "copies":
            self.weights["embed_tokens.weight"] = self.target.get_input_embeddings().weight.clone()
            self.weights["embed_tokens.weight"][MASK] = torch.randn(HIDDEN)
            self.weights["lm_head.weight"] = self.target.lm_head.weight.clone()

    def _shapes(self):
        design = self.design
        queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        layer = {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN]}
        layer |= {"self_attn.q_proj": [queries, HIDDEN], "self_attn.o_proj": [HIDDEN, queries]}
        layer |= {f"self_attn.{part}_proj": [keys, HIDDEN] for part in "kv"}
        layer |= {f"self_attn.{part}_norm": [HEAD_SIZE] for part in "qk"}
        layer |= {"mlp.gate_proj": [INNER, HIDDEN], "mlp.up_proj": [INNER, HIDDEN], "mlp.down_proj": [HIDDEN, INNER]}
        top = {"fc": [HIDDEN, len(design.taps) * HIDDEN], "hidden_norm": [HIDDEN], "norm": [HIDDEN]}
        if design.tables in ("own", "reduced"):
            top["lm_head"] = [len(self.ids), HIDDEN]
        if design.tables == "own":
            top["embed_tokens"] = [VOCABULARY, HIDDEN]
        if design.kind == "dspark":
            top |= {"markov_head.markov_w1": [VOCABULARY, RANK], "markov_head.markov_w2": [len(self.ids), RANK]}
            top["confidence_head.proj"] = [1, HIDDEN + RANK]
        if design.kind == "dflash2":
            top["candidate_selector.hidden_projection"] = [RANK, HIDDEN]
            top |= {f"candidate_selector.{side}_codebook": [VOCABULARY, RANK] for side in ("predecessor", "successor")}
            for name in ("attention_conv", "mlp_conv"):
                layer[f"{name}.base_kernel"] = [2, KERNEL, HIDDEN]
                layer[f"{name}.kernel_projection"] = [2 * KERNEL * HIDDEN // GROUP, HIDDEN]
        top |= {f"layers.{index}.{name}": shape for index in range(len(design.causal)) for name, shape in layer.items()}
        return {name if name.endswith(("kernel", "book")) else f"{name}.weight": shape for name, shape in top.items()}

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def _norm(self, x, name):
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.weights[f"{name}.weight"]

    def _rotate(self, x, positions):
        """`x` is [rows, heads, head size]. Each pair of dimensions is a complex number."""
        angles = positions[:, None, None] * THETA ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        pairs = (x[..., ::2], x[..., 1::2]) if self.design.interleaved else x.chunk(2, -1)
        return torch.view_as_real(torch.complex(*pairs) * torch.exp(1j * angles)).flatten(2)

    def _attend(self, x, context, index):
        name, anchor = f"layers.{index}.self_attn", len(context)
        both = torch.cat([context, x])
        positions = torch.arange(len(both))
        q, k, v = (self._linear(both, f"{name}.{part}_proj").unflatten(1, (-1, HEAD_SIZE)) for part in "qkv")
        q = self._rotate(self._norm(q, f"{name}.q_norm"), positions)[anchor:]
        k = self._rotate(self._norm(k, f"{name}.k_norm"), positions)
        k, v = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (k, v))
        window = self.design.windows[index] or len(both)
        own = positions[anchor:, None]
        visible = (positions <= own) & (positions > own - window)
        if not self.design.causal[index]:
            visible = positions > anchor - window
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf) / HEAD_SIZE**0.5
        return self._linear(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1), f"{name}.o_proj")

    def _filter(self, x, normed, name, side):
        if self.design.kind != "dflash2":
            return x
        chosen = self._linear(normed, f"{name}.kernel_projection").view(len(x), 2, KERNEL, -1)
        kernels = self.weights[f"{name}.base_kernel"][side] + chosen[:, side].repeat_interleave(GROUP, -1)
        return torch.stack([sum(kernels[i, t] * x[i - t] for t in range(min(KERNEL, i + 1))) for i in range(len(x))])

    def _streams(self, tokens):
        """The residual stream as it enters each of the target's layers, and then its last norm."""
        for known, streams in self._read.items():
            if known[: len(tokens)] == tokens:
                return [stream[: len(tokens)] for stream in streams]
        last = []
        hook = self.target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
        states = self.target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
        hook.remove()
        self._read[tokens] = [state[0] for state in (*states[:-1], *last)]
        return self._read[tokens]

    def block(self, text):
        """The hidden state for each depth, when the last token of `text` is the anchor."""
        design, streams = self.design, self._streams(text[:-1])
        context = self._norm(self._linear(torch.cat([streams[tap] for tap in design.taps], 1), "fc"), "hidden_norm")
        table = self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        x = table[[text[-1], *[MASK] * (design.block - 1)]] * design.embedding_scale
        for index in range(len(design.causal)):
            name = f"layers.{index}"
            normed = self._norm(x, f"{name}.input_layernorm")
            update = self._attend(self._filter(normed, normed, f"{name}.attention_conv", 0), context, index)
            x = x + self._filter(update, normed, f"{name}.attention_conv", 1)
            normed = self._norm(x, f"{name}.post_attention_layernorm")
            inputs = self._filter(normed, normed, f"{name}.mlp_conv", 0)
            gate, up = (self._linear(inputs, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            update = self._linear(torch.nn.functional.silu(gate) * up, f"{name}.mlp.down_proj")
            x = x + self._filter(update, normed, f"{name}.mlp_conv", 1)
        return self._norm(x, "norm")[0 if design.from_anchor else 1 :]

    def logits(self, hidden, previous, allowed=None):
        """After the token `previous`, at the depth of `hidden`. A trimmed head has only the `allowed` tokens."""
        design, weights = self.design, self.weights
        scores = weights.get("lm_head.weight", self.target.lm_head.weight) @ hidden * design.logit_scale
        if design.softcap:
            scores = design.softcap * torch.tanh(scores / design.softcap)
        if design.kind == "dspark":
            scores += weights["markov_head.markov_w2.weight"] @ weights["markov_head.markov_w1.weight"][previous]
        logits = torch.full([VOCABULARY], -torch.inf).index_put([self.ids], scores)
        if allowed:
            logits[[token for token in range(VOCABULARY) if token not in allowed]] = -torch.inf
        if design.kind == "dflash2":
            logits[logits < logits.topk(TOP_K).values[-1]] = -torch.inf
            before, after = (weights[f"candidate_selector.{side}_codebook"] for side in ("predecessor", "successor"))
            logits += after @ (before[previous] * self._linear(hidden, "candidate_selector.hidden_projection"))
        return logits.numpy()

    def write(self, folder, format, **changes):
        """Returns the head's path. `changes` replace keys of the config, or of the file's architecture."""
        folder.mkdir(exist_ok=True)
        if format in ("llama.cpp", "ik"):
            return self._write_gguf(folder / "head.gguf", format, changes)
        tensors = dict(self.weights)
        if self.design.tables == "reduced":
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.ids)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self._config(format) | changes))
        return folder

    def _own_keys(self):
        sizes = {"conv_kernel_size": KERNEL, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}
        by_kind = {"dspark": {"markov_rank": RANK, "markov_head_type": "vanilla"}, "dflash2": sizes}
        return {"block_size": self.design.block, "mask_token_id": MASK} | by_kind.get(self.design.kind, {})

    def _config(self, format):
        """It leaves out which row guesses what, and which layers are causal: each format has its own defaults."""
        design, window = self.design, max(self.design.windows)
        layers = {
            "model_type": "qwen3",
            "vocab_size": VOCABULARY,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": len(design.windows),
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_theta": THETA, "partial_rotary_factor": 0.5},
            "layer_types": [SLIDING if each else FULL for each in design.windows],
            "use_sliding_window": bool(window),
            "sliding_window": window or None,
        }
        if format == "speculators":
            return self._own_keys() | {
                "speculators_model_type": design.kind,
                "transformer_layer_config": layers | {"sliding_window": window - 1 if window else None},
                "aux_hidden_state_layer_ids": list(design.taps),
                "draft_vocab_size": len(self.ids),
            }
        own = self._own_keys() | {"target_layer_ids": [tap - 1 for tap in design.taps]}
        layers["num_target_layers"] = self.target.config.num_hidden_layers
        if format == "DeepSpec":
            return layers | own | {"architectures": ["Qwen3DSparkModel"]}
        own |= {"input_embedding_scale": design.embedding_scale, "output_multiplier": design.logit_scale}
        own["final_logit_softcapping"] = design.softcap or None
        name = {"dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel", "dflash2": "DFlash2DraftModel"}[design.kind]
        return layers | {"architectures": [name], "dflash_config": own, "rope_is_neox_style": not design.interleaved}

    def _write_gguf(self, path, format, changes):
        design = self.design
        keys = {
            "block_count": len(design.windows),
            "context_length": 512,
            "embedding_length": HIDDEN,
            "feed_forward_length": INNER,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD_SIZE,
            "attention.layer_norm_rms_epsilon": EPSILON,
            "rope.freq_base": THETA,
        }
        if any(design.windows):
            keys["attention.sliding_window"] = max(design.windows)
            keys["attention.sliding_window_pattern"] = [bool(window) for window in design.windows]
        metadata = {"tokenizer.ggml.tokens": [str(token) for token in range(VOCABULARY)]}
        if format == "ik":
            architecture, top = "dflash-draft", {"fc": "dflash_fc", "hidden_norm": "dflash_hidden_norm"}
            keys |= {"dflash.block_size": design.block, "dflash.mask_token_id": MASK, "attention.causal": False}
            keys["dflash.target_layer_ids"] = [tap - 1 for tap in design.taps]
        else:
            architecture, top = "dflash", {"hidden_norm": "enc.output_norm"}
            metadata["tokenizer.ggml.mask_token_id"] = MASK
            keys |= {key: value for key, value in self._own_keys().items() if not key.startswith(("markov", "mask"))}
            keys |= {"embedding_scale": design.embedding_scale, "logit_scale": design.logit_scale}
            keys |= {"target_layers": list(design.taps), "final_logit_softcapping": design.softcap or None}

        tensors = {"d2t": (self.ids.numpy(), None)} if design.tables == "reduced" else {}
        for name, values in self.weights.items():
            module = name.split(".")[0]
            name = name.replace(module, (top | {"norm": "output_norm"}).get(module, module), 1)
            for theirs, renamed in GGUF_NAMES.items():
                name = name.replace(theirs, renamed)
            if format == "ik":
                name, values = name.replace("ffn_norm", "post_attention_norm"), values.squeeze()
            tensors[name] = values.numpy(), None
        metadata |= {f"{architecture}.{key}": value for key, value in (keys | changes).items()}
        save_gguf(path, architecture, metadata, tensors)
        return path
