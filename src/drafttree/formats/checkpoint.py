"""A checkpoint's configs and tensors. Only JSON, safetensors and GGUF are read: never pickles, never code."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drafttree.errors import DamagedFile, DrafttreeError, first_line
from drafttree.formats.tensors import StoredTensor, read_safetensors

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
CONVERT_HEAD = (
    "import torch, safetensors.torch as st; "
    "head = torch.load('pytorch_model.bin', 'cpu', weights_only=True); "
    f"st.save_file({{name: tensor.contiguous().clone() for name, tensor in head.items()}}, '{SINGLE_FILE}')"
)
TEXT_KEYS = ("vocab_size", "eos_token_id")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # GGUF's token types. The last four are added tokens.
SPACE = "\u2581"  # How SentencePiece spells a space.


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DamagedFile(
            path, f"Cannot read {path} ({first_line(error)})", "restore it or download it again"
        ) from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    remedy = "mend it or download it again"
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DamagedFile(path, f"{path} is not valid JSON ({first_line(error)})", remedy) from error
    if not isinstance(value, dict):
        raise DamagedFile(path, f"{path} does not hold a JSON object", remedy)
    return value


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def require_weights(name: str, files: Collection[str]) -> None:
    """Refuses a model whose `files` include neither a single safetensors file nor an index of shards."""
    if SINGLE_FILE in files or INDEX_FILE in files:
        return
    if any(file.endswith((".bin", ".pt", ".pth")) for file in files):
        raise DrafttreeError(
            f"{name} has no safetensors weights, and drafttree never loads pickles (.bin, .pt); "
            "convert a model with transformers' save_pretrained, and a draft head by running this in its folder: "
            f'python -c "{CONVERT_HEAD}"'
        )
    raise DrafttreeError(f"{name} has no {SINGLE_FILE} or {INDEX_FILE}; write them with transformers' save_pretrained.")


def weight_files(folder: Path) -> list[str]:
    """The safetensors files to load. As in transformers, a single file wins over an index."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(_is_file_name(name) for name in shards.values()):
        raise DamagedFile(folder / INDEX_FILE, f"{folder / INDEX_FILE} needs a weight_map of files in its own folder")
    return sorted(set(shards.values()))


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as a GGUF file describes it."""

    path: Path
    model: str  # "llama" is SentencePiece. "gpt2" and "gemma4" are BPE.
    splitter: str  # The pre-tokenizer's name: tokenizer.ggml.pre.
    tokens: list[str]
    kinds: list[int]  # Each token's type.
    scores: list[float]
    merges: list[str]
    named: dict[str, int]  # Token ids by role, such as "bos" and "eos".
    end_tokens: list[int]
    also_control: list[int]  # Ids to treat as control tokens, whatever `kinds` says.
    adds_start: bool | None  # None leaves it to the kind of tokenizer.
    adds_space: bool
    template: str | None
    tool_template: str | None
    rstrip: frozenset[int] = frozenset()  # Added tokens that take the whitespace after them.


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, with transformers' config keys and tensor names whatever their format. No weights are read."""

    name: str
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    vocabulary: Vocabulary | None = None  # None if the tokenizer's files are in the folder.
    is_gguf: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)  # Fields of SamplingParams that win over generation_config.


def read_checkpoint(name: str, folder: Path) -> Checkpoint:
    if not (folder / "config.json").exists() and (files := sorted(folder.glob("*.gguf"))):
        raise DrafttreeError(f"{name} is a folder of GGUF files; name one of them, such as {files[0]}.")
    config = read_json(folder / "config.json")
    if isinstance(text_config := config.get("text_config"), dict):  # A multimodal model keeps these with its text part.
        config |= {key: text_config[key] for key in TEXT_KEYS if key in text_config and config.get(key) is None}
    require_weights(name, [path.name for path in folder.glob("*")])
    tensors = {key: tensor for file in weight_files(folder) for key, tensor in read_safetensors(folder / file).items()}
    return Checkpoint(name, folder, config, read_json(folder / "generation_config.json", optional=True), tensors)
