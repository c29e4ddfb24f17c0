"""Finds a model on disk, downloading it if need be."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import INDEX_FILE, TEMPLATE_FILES, read_json, weight_files
from drafttree.formats.drafter import is_drafter
from drafttree.formats.gguf import shard_names

REQUIRED_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
OPTIONAL_FILES = ["generation_config.json", "special_tokens_map.json", "chat_template.json", INDEX_FILE]
OPTIONAL_FILES += TEMPLATE_FILES.values()


def locate(name: str, revision: str | None, check_config: Callable[[dict[str, Any]], object]) -> Path:
    """The folder or GGUF file of a model. `check_config` may refuse a hub model before its weights are fetched.

    A model that is wholly in the cache is used without asking the hub, unless a revision is named.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or os.path.isfile(path):
        return path
    repository, _, file = name.partition(":")
    if name.startswith((".", "/", "~")) or repository.count("/") > 1 or (not file and name.lower().endswith(".gguf")):
        raise DrafttreeError(
            f"There is no folder or file {name}; give a model's folder, a GGUF file, or a hub name such as owner/model."
        )
    if file:
        return _locate_file(repository, file, revision)
    folder = None if revision else _cached(name, "config.json")
    if folder and _is_whole(folder):
        return folder
    folder = _download(name, revision, REQUIRED_FILES + OPTIONAL_FILES)
    if "gguf" in name.lower() and not (folder / "tokenizer.json").exists():
        raise DrafttreeError(f"{name} holds GGUF files; name one of them, as in {name}:FILE.gguf.")
    check_config(read_json(folder / "config.json"))
    return _download(name, revision, weight_files(folder))


def _is_whole(folder: Path) -> bool:
    """A tokenizer's config holds the chat template. Encoder-decoders have none, and are often published without it.

    A trained drafter has no tokenizer at all.
    """
    missing = {file for file in REQUIRED_FILES + weight_files(folder) if not (folder / file).exists()}
    if missing == set(REQUIRED_FILES[1:]):
        return is_drafter(read_json(folder / "config.json"))
    if missing == {"tokenizer_config.json"}:
        return bool(read_json(folder / "config.json").get("is_encoder_decoder"))
    return not missing


def _locate_file(repository: str, file: str, revision: str | None) -> Path:
    if not file.lower().endswith(".gguf") or file.startswith("/") or ".." in Path(file).parts:
        raise DrafttreeError(f"{file!r} is not the name of a GGUF file; give it in full, as in {repository}:FILE.gguf.")
    parts = shard_names(file)
    folder = None if revision else _cached(repository, file)
    if not folder or not all((folder / part).exists() for part in parts):
        folder = _download(repository, revision, [glob.escape(part) for part in parts])
    if not (folder / file).exists():
        raise DrafttreeError(f"{repository} has no file {file}; check its name on the model's page.")
    return folder / file


def _cached(name: str, file: str) -> Path | None:
    """The folder of the cached snapshot that has this file."""
    from huggingface_hub.constants import HF_HUB_CACHE  # The client's own lookup imports its whole HTTP stack.

    root = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    try:
        folder = root / "snapshots" / (root / "refs/main").read_text().strip()
        return folder if (folder / file).is_file() else None
    except (OSError, ValueError):
        return None


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        which = repr(name) + (f" at revision {revision!r}" if revision else "")
        raise DrafttreeError(
            f"Cannot get the model {which} ({first_line(error)}); check the name and your connection, "
            "set HF_TOKEN if it is gated, or give a local folder."
        ) from error
