"""Reads a GGUF model as if it were a transformers checkpoint. Each family supplies a `GgufMap` for the translation."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.gguf import Gguf, read_gguf, refuse_damaged, shard_names
from drafttree.formats.gguf_vocabulary import read_vocabulary
from drafttree.formats.heads import head_kind
from drafttree.formats.tensors import StoredTensor

Tensors = dict[str, StoredTensor]

TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>[\w.]+?)(?P<part>\.(?:weight|bias|scale|input_scale))?")
# Ollama's own files hold the vision and audio parts too.
NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.")
# The keys under general.sampling, and their names in a generation config.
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


class Metadata:
    """A GGUF file's keys. A value of the wrong type, or a missing one without a default, is refused as damage."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self._values = values
        self.architecture: str = self.get("general.architecture", str)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self._values:
            return refuse_damaged(self.path, f"it has no {key}") if default is _REQUIRED else default
        value = self._values[key]
        if not _has_kind(value, kind):
            refuse_damaged(self.path, f"its {key} is {value!r:.80}")
        return value

    def hparam(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A key of the model's architecture, such as block_count for llama.block_count."""
        return self.get(f"{self.architecture}.{key}", kind, default)

    def without(self, key: str) -> "Metadata":
        """All but one key of the architecture, which the caller deals with itself."""
        left_out = f"{self.architecture}.{key}"
        return Metadata(self.path, {name: value for name, value in self._values.items() if name != left_out})

    def with_default(self, key: str, value: Any) -> "Metadata":
        """With a value for a key of the architecture, in case the file lacks it."""
        return Metadata(self.path, {f"{self.architecture}.{key}": value, **self._values})

    def is_list(self, key: str) -> bool:
        """Whether a key of the architecture is a list with some items."""
        value = self._values.get(f"{self.architecture}.{key}")
        return isinstance(value, list) and bool(value)

    def by_layer(self, key: str, kind: type, layers: int, default: Any = _REQUIRED) -> list[Any]:
        """A key of the architecture that has either one value for all layers, or a list with one for each."""
        if self.is_list(key):
            return self.items(f"{self.architecture}.{key}", kind, layers)
        return [self.hparam(key, kind, default)] * layers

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


class GgufMap(NamedTuple):
    """How the files of one GGUF architecture translate to a family's config and tensor names."""

    # Makes the config. It removes any tensors that are settings rather than weights.
    read_config: Callable[[Metadata, Tensors], dict[str, Any]]
    # Given that config, undoes what llama.cpp's converter did to tensors. They still have their GGUF names.
    convert: Callable[[Tensors, Mapping[str, Any]], Tensors]
    # Modules by their GGUF names, with {} for a layer's number, as in "blk.{}.attn_q": "layers.{}.self_attn.q_proj".
    # A name with its ending, as in "blk.{}.ssm_dt.bias", stands for that one tensor.
    names: Mapping[str, str]


def _rename(name: str, names: Mapping[str, str]) -> str:
    """An unknown tensor keeps its name, under which the loader refuses it."""
    match = TENSOR_NAME.fullmatch(name)
    if not match:
        return name
    module = match["module"] if match["layer"] is None else "blk.{}." + match["module"]
    part = match["part"] or ""
    if module + part in names:
        return names[module + part].format(match["layer"])
    return names[module].format(match["layer"]) + part if module in names else name


def read_gguf_checkpoint(
    name: str, path: Path, architectures: Mapping[str, GgufMap], header: Gguf | None = None
) -> Checkpoint:
    """`header` stands in for a file that is still on the hub."""
    file = header or read_gguf(path)
    metadata = Metadata(path.with_name(shard_names(path.name)[0]), file.metadata)
    if metadata.architecture not in architectures:
        metadata.refuse("general.architecture", f"with one of: {', '.join(architectures)}")
    gguf_map = architectures[metadata.architecture]
    tensors = {key: tensor for key, tensor in file.tensors.items() if not key.startswith(NOT_TEXT)}
    config = gguf_map.read_config(metadata, tensors)
    renamed = {_rename(key, gguf_map.names): tensor for key, tensor in gguf_map.convert(tensors, config).items()}
    if head_kind(config):
        return Checkpoint(name, path.parent, config, {}, renamed, is_gguf=True)
    vocabulary = read_vocabulary(metadata)
    generation = {name: metadata.get(f"general.sampling.{key}", float, None) for key, name in SAMPLING.items()}
    generation["eos_token_id"] = vocabulary.end_tokens
    generation["suppress_tokens"] = metadata.items("tokenizer.ggml.suppress_tokens", int)
    return Checkpoint(name, path.parent, config, generation, renamed, vocabulary, is_gguf=True)
