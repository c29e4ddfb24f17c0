"""Finds a model on disk, and downloads what the cache lacks of it."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import (
    INDEX_FILE,
    SINGLE_FILE,
    TEMPLATE_FILES,
    read_json,
    require_weights,
    weight_files,
)
from drafttree.formats.drafter import is_drafter
from drafttree.formats.gguf import shard_names
from drafttree.formats.hub_cache import COMMIT, Snapshot, find_snapshot
from drafttree.formats.hub_client import HubError, NoSuchRevision, download, is_offline, list_files
from drafttree.formats.hub_repair import check_small_files

CONFIG, TOKENIZER, TOKENIZER_CONFIG = "config.json", "tokenizer.json", "tokenizer_config.json"
GENERATION_CONFIG, TEMPLATE_JSON = "generation_config.json", "chat_template.json"

# A model may lack any of these. If it has one, that file may change its answers.
OPTIONAL_FILES = [TOKENIZER_CONFIG, GENERATION_CONFIG, "special_tokens_map.json", TEMPLATE_JSON]
OPTIONAL_FILES += TEMPLATE_FILES.values()

CheckConfig = Callable[[dict[str, Any]], object]


class _Layout(Protocol):
    """The files that make up a model in a repository."""

    def required(self, snapshot: Snapshot) -> list[str]:
        """The files without which it cannot load, as far as the cached ones tell."""

    def optional(self, snapshot: Snapshot) -> list[str]:
        """The files that are used if the repository has them."""

    def fetch(self, snapshot: Snapshot, on_hub: set[str]) -> None:
        """Downloads the model's files, or refuses it before any weights are downloaded."""


class _Safetensors:
    """A transformers checkpoint, or a trained drafter, which has no tokenizer."""

    def __init__(self, check_config: CheckConfig) -> None:
        self._check_config = check_config

    def _is_drafter(self, snapshot: Snapshot) -> bool:
        return snapshot.has(CONFIG) and is_drafter(read_json(snapshot.folder / CONFIG))

    def required(self, snapshot: Snapshot) -> list[str]:
        tokenizer = [] if self._is_drafter(snapshot) else [TOKENIZER]
        return [CONFIG, *tokenizer, *weight_files(snapshot.folder)]

    def optional(self, snapshot: Snapshot) -> list[str]:
        return [] if self._is_drafter(snapshot) else OPTIONAL_FILES

    def fetch(self, snapshot: Snapshot, on_hub: set[str]) -> None:
        name = snapshot.repository
        gguf_files = sorted(file for file in on_hub if file.endswith(".gguf"))
        if gguf_files and not (CONFIG in on_hub and on_hub & {SINGLE_FILE, INDEX_FILE}):
            raise DrafttreeError(f"{name} holds GGUF files; name one of them, as in {name}:{gguf_files[0]}.")
        if CONFIG not in on_hub:
            raise DrafttreeError(f"{name} has no {CONFIG}; give a whole model in transformers' format, or a GGUF file.")
        require_weights(name, on_hub)
        index = [] if SINGLE_FILE in on_hub else [INDEX_FILE]
        download(snapshot, on_hub & {CONFIG, TOKENIZER, *OPTIONAL_FILES, *index})
        self._check_config(read_json(snapshot.folder / CONFIG))
        if TOKENIZER not in on_hub and not self._is_drafter(snapshot):
            raise DrafttreeError(
                f"{name} has no {TOKENIZER}; save the model and its tokenizer to a folder with transformers' "
                "save_pretrained, and give that folder."
            )
        weights = weight_files(snapshot.folder)
        if SINGLE_FILE in on_hub and not all(map(snapshot.has, weights)):  # An index beside it may be stale.
            weights = [SINGLE_FILE]
        if absent := [file for file in weights if file not in on_hub]:
            raise DrafttreeError(f"{name} lacks {absent[0]}, which its index names; use another revision or model.")
        download(snapshot, weights)


class _Gguf:
    """A GGUF file, with the other parts of it if it is split."""

    def __init__(self, file: str) -> None:
        self._parts = shard_names(file)

    def required(self, snapshot: Snapshot) -> list[str]:
        return self._parts

    def optional(self, snapshot: Snapshot) -> list[str]:
        return []

    def fetch(self, snapshot: Snapshot, on_hub: set[str]) -> None:
        if absent := [part for part in self._parts if part not in on_hub]:
            raise DrafttreeError(f"{snapshot.repository} has no file {absent[0]}; check its name on the model's page.")
        download(snapshot, self._parts)


def locate(name: str, revision: str | None, check_config: CheckConfig) -> Path:
    """The folder or GGUF file of a model. `check_config` may refuse a hub model before its weights are fetched.

    A model that is wholly in the cache is used without asking the hub, unless a branch or tag is named.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or os.path.isfile(path):
        return path
    repository, _, file = name.partition(":")
    if name.startswith((".", "/", "~")) or repository.count("/") > 1 or (not file and name.lower().endswith(".gguf")):
        raise DrafttreeError(
            f"There is no folder or file {name}; give a model's folder, a GGUF file, or a hub name such as owner/model."
        )
    if not file:
        snapshot = _snapshot(repository, revision, _Safetensors(check_config))
        check_small_files(snapshot, [CONFIG, TOKENIZER, *OPTIONAL_FILES])
        return snapshot.folder
    if not file.lower().endswith(".gguf") or file.startswith("/") or ".." in Path(file).parts:
        raise DrafttreeError(f"{file!r} is not the name of a GGUF file; give it in full, as in {repository}:FILE.gguf.")
    return _snapshot(repository, revision, _Gguf(Path(file).as_posix())).folder / file


def _snapshot(repository: str, revision: str | None, layout: _Layout) -> Snapshot:
    """The model's snapshot: from the cache, completed from the hub if need be."""
    branch = revision or "main"
    cached = find_snapshot(repository, branch)
    wants_newest = bool(revision) and not COMMIT.fullmatch(branch)
    try:
        if cached and not wants_newest and all(map(cached.has, layout.required(cached))):
            if not cached.missing(layout.optional(cached)):
                return cached
            with suppress(NoSuchRevision):  # Fetching a small file must not swap the model for a newer one.
                return _fetch(repository, cached.commit, layout)
        return _fetch(repository, branch, layout)
    except HubError as error:
        if cached is None or (wants_newest and isinstance(error, NoSuchRevision)):
            raise DrafttreeError(f"Cannot download the model {repository}: {error}") from error
        if lacking := [file for file in layout.required(cached) if not cached.has(file)]:
            problem = f"The cache lacks {lacking[0]} of {repository}, which cannot be downloaded"
            raise DrafttreeError(f"{problem}: {error}") from error
        if files := ", ".join(_worth_a_warning(cached, cached.missing(layout.optional(cached)))):
            warnings.warn(f"Loading {repository} without {files}, which the cache lacks: {error}", stacklevel=2)
        elif wants_newest and not is_offline():
            warnings.warn(f"Loading the cached {repository} without checking for a newer one: {error}", stacklevel=2)
        return cached


def _fetch(repository: str, revision: str, layout: _Layout) -> Snapshot:
    snapshot, on_hub = list_files(repository, revision)
    layout.fetch(snapshot, on_hub)
    snapshot.mark_absent(file for file in layout.optional(snapshot) if file not in on_hub)
    snapshot.set_ref(revision)  # Last, so that a failed update leaves the earlier commit in use.
    return snapshot


def _worth_a_warning(snapshot: Snapshot, missing: list[str]) -> list[str]:
    """Those of the `missing` files that the hub is known to have, or that most models have."""
    if not missing:
        return []
    usual = {TOKENIZER_CONFIG, GENERATION_CONFIG}
    in_config = read_json(snapshot.folder / TOKENIZER_CONFIG, optional=True).get("chat_template")
    if not in_config and not snapshot.has(TEMPLATE_JSON):
        usual.add(TEMPLATE_FILES["default"])
    return [file for file in missing if file in usual or snapshot.is_on_hub(file)]
