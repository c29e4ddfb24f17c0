"""The drafters that `draft="auto"` tries for a target, best first."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from drafttree.drafters.loading import BUILT_IN
from drafttree.drafters.published.mtp import has_built_in_layer
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.gguf import shard_names
from drafttree.formats.gguf_tags import LAST_WORD
from drafttree.formats.hub_cache import snapshot_of
from drafttree.formats.hub_client import list_files
from drafttree.formats.hub_headers import RemoteTensor
from drafttree.formats.ollama_store import find_model, hub_style, is_ollama_name
from drafttree.models.base import Model
from drafttree.models.decoder import Decoder
from drafttree.models.partners import find_partner

HEAD_PREFIXES = ("dspark-", "dflash-", "mtp-", "eagle3-")  # In the names of GGUF heads, by their published acceptance.

# A pattern for the target's name, and a head that was trained for it.
PUBLISHED_HEADS = [
    (r"qwen3-(4|8|14)b", "deepseek-ai/dspark_qwen3_{}b_block7"),
    (r"qwen3-(32|30b-a3)b", "RedHatAI/Qwen3-{}B-speculator.eagle3"),
    (r"qwen3\.5-(4|27)b", "z-lab/Qwen3.5-{}B-DFlash"),
    (r"llama-3\.1-(8)b-instruct", "z-lab/LLaMA3.1-{}B-Instruct-DFlash-UltraChat"),
    (r"gpt-oss-(20)b", "RedHatAI/gpt-oss-{}b-speculator.eagle3"),
    (r"gemma-?4-(e2|e4|12|26b-a4|31)b-(?:it|instruct)", "google/gemma-4-{}B-it-assistant"),
]
OTHER_TRAINING = re.compile(r"base|2507|thinking|distill|r1-")  # Such a model has other weights than a head's target.

COMMON_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_BYTES_FOR_COMMON = 1_100_000_000  # Of the weights that a target's pass reads: eight times the drafter's.


def _model_name(file: str) -> str:
    """A GGUF file's name without its tag, its kind of head and its punctuation."""
    name = re.sub("|".join(HEAD_PREFIXES), "", PurePath(file).name.lower())
    return re.sub(r"[\W_]|gguf$", "", re.sub(r"[-.](ud-)?(i?q\d|b?f\d|[mn][xv]fp)\w*(-\d+-of-\d+)?\.gguf$", "", name))


def heads_among(files: list[str], target_file: str, holds_one_model: bool) -> list[str]:
    """The GGUF heads for a target, one of each kind. Where several models lie together, the names must agree.

    Of one kind it takes the head with the target's tag, or else the usual one.
    """
    tag = match["tag"].lower() if (match := LAST_WORD.search(target_file)) else ""
    suitable = [
        file
        for file in sorted(files)
        if file.endswith(".gguf") and shard_names(file)[0] == file
        if holds_one_model or _model_name(file) == _model_name(target_file)
    ]
    suitable.sort(
        key=lambda file: [bool(wanted) and wanted in file.lower() for wanted in (tag, "q4_k", "q8_0")], reverse=True
    )
    by_kind = (
        next((file for file in suitable if prefix in PurePath(file).name.lower()), None) for prefix in HEAD_PREFIXES
    )
    return [file for file in by_kind if file]


def _heads_beside(target: Checkpoint) -> list[str]:
    """Those in the target's repository, in its folder or in its entry in Ollama's store."""
    if is_ollama_name(target.name):
        return [str(path) for kind, path in find_model(target.name).layers.items() if kind == "draft"]
    tensor = next(iter(target.tensors.values()))
    path = tensor.path
    if isinstance(tensor, RemoteTensor):  # Only its header has been read.
        snapshot, file = tensor.file.snapshot, tensor.file.file
        files = list(list_files(snapshot.repository, snapshot.commit)[1])
    elif found := snapshot_of(path):
        snapshot, file = found
        files = list(snapshot.listing or snapshot.files())
    else:
        names = [other.name for other in path.parent.glob("*.gguf")]
        return [str(Path(path.parent, head)) for head in heads_among(names, path.name, holds_one_model=False)]
    return [f"{snapshot.repository}:{head}" for head in heads_among(files, file, holds_one_model=True)]


def published_head(model: str) -> str | None:
    """The head for a hub name or path, by its last part."""
    name = PurePath(hub_style(model)).name.lower()
    for pattern, head in PUBLISHED_HEADS:
        if (match := re.search(pattern, name)) and not OTHER_TRAINING.search(name):
            return head.format(match[1].upper())
    return None


def candidates(target: Model, checkpoint: Checkpoint) -> Iterator[str]:
    """A built-in layer, a head beside the file, a published head, a small sibling, and the common drafter."""
    if isinstance(target, Decoder):  # Heads read its hidden states.
        if has_built_in_layer(checkpoint):
            yield BUILT_IN
        if checkpoint.is_gguf:
            yield from _heads_beside(checkpoint)
        if head := published_head(checkpoint.name):
            yield head
    if sibling := find_partner(checkpoint):
        yield sibling
    if target.pass_bytes >= LEAST_BYTES_FOR_COMMON and target.verifies != "nothing" and not target.max_source:
        yield COMMON_DRAFTER
