"""A GGUF model, put in the terms of a transformers checkpoint, so that nothing above knows the difference."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NoReturn

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint, Vocabulary
from drafttree.formats.gguf import read_gguf, refuse_damaged, shard_names
from drafttree.formats.gguf_end_tokens import END_ROLES, find_end_tokens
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

_REQUIRED: Any = object()


def _has_kind(value: Any, kind: type) -> bool:
    return isinstance(value, (int, float) if kind is float else kind)


class _Metadata:
    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self._values = path, values

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self._values:
            return refuse_damaged(self.path, f"it has no {key}") if default is _REQUIRED else default
        value = self._values[key]
        if not _has_kind(value, kind):
            refuse_damaged(self.path, f"its {key} is {value!r:.80}")
        return value

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        """A list, which is empty if the file lacks it. As in llama.cpp, items past `length` are dropped."""
        items: list[Any] = self.get(key, list, [])
        if items and (len(items) < (length or 0) or not _has_kind(items[0], kind)):
            refuse_damaged(self.path, f"its {key} has {len(items)} items, such as {items[0]!r:.80}")
        return items[:length]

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
        "rope_parameters": rope,
        "rope_divisors": divisors.floats().tolist() if divisors and divisors.count == head_size // 2 else divisors,
    }


def _split_qkv(tensors: dict[str, StoredTensor], config: dict[str, Any]) -> dict[str, StoredTensor]:
    """Replaces each fused attn_qkv weight or bias with its three parts, which lie one below the other."""
    query_rows = config["num_attention_heads"] * config["head_dim"]
    key_rows = config["num_key_value_heads"] * config["head_dim"]
    parts = {"attn_q": (0, query_rows), "attn_k": (query_rows, key_rows), "attn_v": (query_rows + key_rows, key_rows)}
    rows = query_rows + 2 * key_rows
    split = {}
    for name, tensor in tensors.items():
        if ".attn_qkv." not in name:
            split[name] = tensor
            continue
        if tensor.shape[0] != rows:
            refuse_damaged(tensor.path, f"its {name} has {tensor.shape[0]} rows, and its heads need {rows}")
        for module, (start, count) in parts.items():
            part = name.replace("attn_qkv", module)
            if part in tensors:
                refuse_damaged(tensor.path, f"it has both {name} and {part}")
            split[part] = tensor.rows(start, count)
    return split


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
    ids = {role: token(role, defaults.get(role)) for role in ("bos", "unknown", "padding", *END_ROLES)}
    named = {role: number for role, number in ids.items() if number is not None}
    ends = find_end_tokens(tokens, named)
    return Vocabulary(
        path=metadata.path,
        model=model,
        splitter=own("pre", str, "default"),
        tokens=tokens,
        kinds=metadata.items("tokenizer.ggml.token_type", int, len(tokens)) or [1] * len(tokens),
        scores=metadata.items("tokenizer.ggml.scores", float, len(tokens)),
        merges=metadata.items("tokenizer.ggml.merges", str),
        named=named,
        end_tokens=ends.ids,
        also_control=ends.found_by_text,
        adds_start=own("add_bos_token", bool, None),
        adds_space=own("add_space_prefix", bool, True),
        template=metadata.get("tokenizer.chat_template", str, None),
        tool_template=metadata.get("tokenizer.chat_template.tool_use", str, None),
    )


def read_gguf_checkpoint(name: str, path: Path) -> Checkpoint:
    file = read_gguf(path)
    metadata = _Metadata(path.with_name(shard_names(path.name)[0]), file.metadata)
    tensors = dict(file.tensors)
    config, vocabulary = _config(metadata, tensors), _vocabulary(metadata)
    generation = {name: metadata.get(f"general.sampling.{key}", float, None) for key, name in SAMPLING.items()}
    generation["eos_token_id"] = vocabulary.end_tokens
    generation["suppress_tokens"] = metadata.items("tokenizer.ggml.suppress_tokens", int)
    return Checkpoint(name, path.parent, config, generation, _rename(_split_qkv(tensors, config), config), vocabulary)
