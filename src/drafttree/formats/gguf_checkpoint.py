"""A GGUF model, put in the terms of a transformers checkpoint, so that nothing above knows the difference."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NoReturn

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import CONTROL, Checkpoint, Vocabulary
from drafttree.formats.gguf import read_gguf, refuse_damaged
from drafttree.formats.tensors import StoredTensor

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama.
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file names one end token where the model may have several. llama.cpp ends at these too.
END_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}

_REQUIRED: Any = object()


class _Metadata:
    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self._values = path, values

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self._values:
            return refuse_damaged(self.path, f"it has no {key}") if default is _REQUIRED else default
        value = self._values[key]
        if not isinstance(value, (int, float) if kind is float else kind):
            refuse_damaged(self.path, f"its {key} is {value!r:.80}")
        return value

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items: list[Any] = self.get(key, list, [])
        if items and (length not in (None, len(items)) or not isinstance(items[0], kind)):
            refuse_damaged(self.path, f"its {key} has {len(items)} items, such as {items[0]!r:.80}")
        return items

    def refuse(self, key: str, remedy: str = "without it") -> NoReturn:
        raise DrafttreeError(
            f"{self.path} has {key}={self._values[key]!r:.80}, which is not supported; use a model {remedy}."
        )


def _config(metadata: _Metadata, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    family = metadata.get("general.architecture", str)
    if family not in ARCHITECTURES:
        metadata.refuse("general.architecture", f"with one of: {', '.join(ARCHITECTURES)}")

    def own(key: str, kind: type, default: Any = _REQUIRED) -> Any:
        return metadata.get(f"{family}.{key}", kind, default)

    config = {name: own(key, int) for key, name in SIZES.items()}
    heads = config["num_attention_heads"]
    head_size = own("attention.key_length", int, config["hidden_size"] // max(1, heads))
    usual = {"expert_count": 0, "attention.causal": True, "rope.scaling.attn_factor": 1}
    for key, value in {**usual, "rope.dimension_count": head_size, "attention.value_length": head_size}.items():
        if own(key, float, value) != value:
            metadata.refuse(f"{family}.{key}")
    if "token_embd.weight" not in tensors:
        refuse_damaged(metadata.path, "it has no token_embd.weight")

    rope = {"rope_theta": own("rope.freq_base", float, 10000.0)}
    kind, factor = own("rope.scaling.type", str, "linear"), own("rope.scaling.factor", float, 0)
    if kind != "none":
        rope.update(rope_type=kind, factor=factor or own("rope.scale_linear", float, 0) or 1)
    divisors = tensors.pop("rope_freqs.weight", None)  # Llama 3's scaling, worked out.
    return config | {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": own("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "rms_norm_eps": own("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": rope,
        "rope_divisors": divisors.floats().tolist() if divisors and divisors.count == head_size // 2 else divisors,
    }


def _rename(tensors: dict[str, StoredTensor], config: dict[str, Any]) -> dict[str, StoredTensor]:
    renamed = {}
    for name, tensor in tensors.items():
        if (match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)) and match[2] in MODULES:
            layer, module, part = match.groups()
            name = f"model.layers.{layer}." * bool(layer) + f"{MODULES[module]}.{part}"
            if config["model_type"] == "llama" and module in ("attn_q", "attn_k"):
                tensor = dataclasses.replace(tensor, paired_rows=config["head_dim"])
        renamed[name] = tensor
    return renamed


def _vocabulary(metadata: _Metadata) -> Vocabulary:
    def own(key: str, kind: type, default: Any = _REQUIRED) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", kind, default)

    def token(key: str, default: int | None) -> int | None:
        number: int | None = own(f"{key}_token_id", int, default)
        return number if number is not None and 0 <= number < len(tokens) else None

    model, tokens = own("model", str), metadata.items("tokenizer.ggml.tokens", str)
    if not tokens:
        refuse_damaged(metadata.path, "it has no tokenizer.ggml.tokens")
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    named = {key: token(key, defaults.get(key)) for key in ("bos", "eos", "eot", "eom", "unknown", "padding")}
    return Vocabulary(
        model=model,
        splitter=own("pre", str, "default"),
        tokens=tokens,
        kinds=metadata.items("tokenizer.ggml.token_type", int, len(tokens)) or [1] * len(tokens),
        scores=metadata.items("tokenizer.ggml.scores", float, len(tokens)),
        merges=metadata.items("tokenizer.ggml.merges", str),
        named={key: number for key, number in named.items() if number is not None},
        adds_start=own("add_bos_token", bool, None),
        adds_space=own("add_space_prefix", bool, True),
        template=metadata.get("tokenizer.chat_template", str, None),
        tool_template=metadata.get("tokenizer.chat_template.tool_use", str, None),
    )


def read_gguf_checkpoint(name: str, path: Path) -> Checkpoint:
    file = read_gguf(path)
    metadata, tensors = _Metadata(path, file.metadata), dict(file.tensors)
    config, vocabulary = _config(metadata, tensors), _vocabulary(metadata)
    kinds = zip(vocabulary.tokens, vocabulary.kinds, strict=True)
    ends = [number for number, (token, kind) in enumerate(kinds) if kind == CONTROL and token in END_TOKENS]
    generation = {name: metadata.get(f"general.sampling.{key}", float, None) for key, name in SAMPLING.items()}
    generation["eos_token_id"] = ends + [vocabulary.named[k] for k in ("eos", "eot", "eom") if k in vocabulary.named]
    return Checkpoint(name, path.parent, config, generation, _rename(tensors, config), vocabulary)
