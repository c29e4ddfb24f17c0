"""Finds a model on disk, downloading it if need be."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import INDEX_FILE, read_json, weight_files

REQUIRED_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
OPTIONAL_FILES = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja", INDEX_FILE]


def locate(name: str, revision: str | None, check_config: Callable[[dict[str, Any]], object]) -> Path:
    """The folder of a local or hub model. `check_config` may refuse a hub model before its weights are fetched.

    A model that is wholly in the cache is used without asking the hub, unless a revision is named.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise DrafttreeError(f"{name} is a file; give the folder that holds config.json and the weights.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise DrafttreeError(f"There is no folder {name}; give a model's folder, or a hub name such as owner/model.")
    if revision is None and (folder := _cached(name)):
        return folder
    folder = _download(name, revision, REQUIRED_FILES + OPTIONAL_FILES)
    check_config(read_json(folder / "config.json"))
    return _download(name, revision, weight_files(folder))


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a valid name; the download will say so.
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all((folder / file).exists() for file in REQUIRED_FILES + weight_files(folder)) else None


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
