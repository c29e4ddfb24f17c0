"""Finds a model of the hub on disk, and downloads what the cache lacks of it."""

import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import (
    INDEX_FILE,
    SINGLE_FILE,
    TEMPLATE_FILES,
    Checkpoint,
    read_json,
    require_weights,
    weight_files,
)
from drafttree.formats.drafter import is_drafter
from drafttree.formats.hub_cache import Snapshot, find_snapshot
from drafttree.formats.hub_client import HubError, NoSuchRevision, download, is_offline, list_files
from drafttree.formats.hub_gguf import best_cached, cached_snapshots, locate_gguf
from drafttree.formats.hub_headers import RemoteFile, RemoteGguf, read_remote_safetensors, reading_headers
from drafttree.formats.hub_names import HubName
from drafttree.formats.hub_repair import check_small_files
from drafttree.formats.installed import advice_on

CONFIG, TOKENIZER, TOKENIZER_CONFIG = "config.json", "tokenizer.json", "tokenizer_config.json"
GENERATION_CONFIG, TEMPLATE_JSON = "generation_config.json", "chat_template.json"

# A model may lack any of these. If it has one, that file may change its answers.
OPTIONAL_FILES = [TOKENIZER_CONFIG, GENERATION_CONFIG, "special_tokens_map.json", TEMPLATE_JSON]
OPTIONAL_FILES += TEMPLATE_FILES.values()


class Checks(Protocol):
    """Each of these may refuse a model before its weights are downloaded."""

    check_config: Callable[[Mapping[str, Any]], object]

    def check_safetensors(self, checkpoint: Checkpoint) -> None: ...

    def check_gguf(self, model: RemoteGguf) -> None: ...


class _OnlyGguf(Exception):
    """The repository turned out to hold GGUF files, and no whole checkpoint."""


def _holds_only_gguf(files: Collection[str]) -> bool:
    has_checkpoint = CONFIG in files and (SINGLE_FILE in files or INDEX_FILE in files)
    return not has_checkpoint and any(file.endswith(".gguf") for file in files)


def _is_drafter(snapshot: Snapshot) -> bool:
    return snapshot.has(CONFIG) and is_drafter(read_json(snapshot.folder / CONFIG))


def _required(snapshot: Snapshot) -> list[str]:
    """The files without which a checkpoint cannot load, as far as the cached ones tell."""
    tokenizer = [] if _is_drafter(snapshot) else [TOKENIZER]
    return [CONFIG, *tokenizer, *weight_files(snapshot.folder)]


def _optional(snapshot: Snapshot) -> list[str]:
    """The files that are used if the repository has them."""
    return [] if _is_drafter(snapshot) else OPTIONAL_FILES


def locate(name: HubName, checks: Checks) -> Path:
    """The folder or GGUF file of a model.

    A model that is wholly in the cache is used without asking the hub, unless a branch or tag is named.
    """
    listings = [] if name.wants_newest else [snapshot.listing or () for snapshot in cached_snapshots(name)]
    if name.means_gguf or any(map(_holds_only_gguf, listings)):
        return locate_gguf(name, checks.check_gguf)
    cached = find_snapshot(name.repository, name.branch)
    try:
        snapshot = _complete(name, cached, checks)
    except _OnlyGguf:
        return locate_gguf(name, checks.check_gguf)
    except HubError as error:
        is_gone = name.wants_newest and isinstance(error, NoSuchRevision)
        may_be_gguf = cached is None or not (cached.listing or cached.has(CONFIG))
        if may_be_gguf and not is_gone and (path := best_cached(name, error)):
            return path
        if cached is None or is_gone:
            raise DrafttreeError(f"Cannot download the model {name}: {error}{advice_on(str(name))}") from error
        _check_usable(name, cached, error)
        snapshot = cached
    check_small_files(snapshot, [CONFIG, TOKENIZER, *OPTIONAL_FILES])
    return snapshot.folder


def _complete(name: HubName, cached: Snapshot | None, checks: Checks) -> Snapshot:
    """A checkpoint's snapshot: from the cache, completed from the hub if need be."""
    if cached and not name.wants_newest and all(map(cached.has, _required(cached))):
        if not cached.missing(_optional(cached)):
            return cached
        with suppress(NoSuchRevision):  # Fetching a small file must not swap the model for a newer one.
            return _fetch(name.repository, cached.commit, checks)
    return _fetch(name.repository, name.branch, checks)


def _check_usable(name: HubName, cached: Snapshot, error: HubError) -> None:
    """Refuses or warns of what a cached checkpoint lacks, after a request has failed with `error`."""
    if lacking := [file for file in _required(cached) if not cached.has(file)]:
        raise DrafttreeError(f"The cache lacks {lacking[0]} of {name}, which cannot be downloaded: {error}") from error
    if files := ", ".join(_worth_a_warning(cached, cached.missing(_optional(cached)))):
        warnings.warn(f"Loading {name} without {files}, which the cache lacks: {error}", stacklevel=2)
    elif name.wants_newest and not is_offline():
        warnings.warn(f"Loading the cached {name} without checking for a newer one: {error}", stacklevel=2)


def _fetch(repository: str, revision: str, checks: Checks) -> Snapshot:
    snapshot, on_hub = list_files(repository, revision)
    if _holds_only_gguf(on_hub):
        raise _OnlyGguf
    config = _fetch_small_files(snapshot, on_hub, checks)
    _fetch_weights(snapshot, on_hub, config, checks)
    snapshot.mark_absent(file for file in _optional(snapshot) if file not in on_hub)
    snapshot.set_ref(revision)  # Last, so that a failed update leaves the earlier commit in use.
    return snapshot


def _fetch_small_files(snapshot: Snapshot, on_hub: Mapping[str, int], checks: Checks) -> dict[str, Any]:
    """Downloads all but the weights, and returns the config."""
    name = snapshot.repository
    if CONFIG not in on_hub:
        raise DrafttreeError(f"{name} has no {CONFIG}; give a whole model in transformers' format, or a GGUF file.")
    require_weights(name, on_hub)
    index = [] if SINGLE_FILE in on_hub else [INDEX_FILE]
    download(snapshot, on_hub.keys() & {CONFIG, TOKENIZER, *OPTIONAL_FILES, *index})
    config = read_json(snapshot.folder / CONFIG)
    checks.check_config(config)
    if TOKENIZER not in on_hub and not is_drafter(config):
        raise DrafttreeError(
            f"{name} has no {TOKENIZER}; save the model and its tokenizer to a folder with transformers' "
            "save_pretrained, and give that folder."
        )
    return config


def _fetch_weights(snapshot: Snapshot, on_hub: Mapping[str, int], config: dict[str, Any], checks: Checks) -> None:
    name = snapshot.repository
    weights = weight_files(snapshot.folder)
    if SINGLE_FILE in on_hub and not all(map(snapshot.has, weights)):  # An index beside it may be stale.
        weights = [SINGLE_FILE]
    if absent := [file for file in weights if file not in on_hub]:
        raise DrafttreeError(f"{name} lacks {absent[0]}, which its index names; use another revision or model.")
    if all(map(snapshot.has, weights)):
        return
    with reading_headers(name):
        headers = [read_remote_safetensors(RemoteFile(snapshot, file, on_hub[file])) for file in weights]
        tensors = {key: tensor for header in headers for key, tensor in header.items()}
        checks.check_safetensors(Checkpoint(name, snapshot.folder, config, {}, tensors))
    download(snapshot, weights)


def _worth_a_warning(snapshot: Snapshot, missing: list[str]) -> list[str]:
    """Those of the `missing` files that the hub is known to have, or that most models have."""
    if not missing:
        return []
    usual = {TOKENIZER_CONFIG, GENERATION_CONFIG}
    in_config = read_json(snapshot.folder / TOKENIZER_CONFIG, optional=True).get("chat_template")
    if not in_config and not snapshot.has(TEMPLATE_JSON):
        usual.add(TEMPLATE_FILES["default"])
    return [file for file in missing if file in usual or snapshot.is_on_hub(file)]
