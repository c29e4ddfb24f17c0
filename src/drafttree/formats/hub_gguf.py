"""Finds a GGUF model of the hub in the caches, or downloads it."""

import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from drafttree.errors import DrafttreeError
from drafttree.formats.gguf import shard_names
from drafttree.formats.gguf_tags import model_files, pick_file, tag_of
from drafttree.formats.hub_cache import Snapshot, all_snapshots, find_snapshot, gguf_caches
from drafttree.formats.hub_client import HubError, NoSuchRevision, download, is_offline, list_files
from drafttree.formats.hub_headers import RemoteGguf, reading_headers
from drafttree.formats.hub_names import HubName
from drafttree.formats.installed import advice_on

CheckGguf = Callable[[RemoteGguf], object]


def _pick(name: HubName, files: Iterable[str]) -> str | None:
    return name.file or pick_file((file for file in files if file.startswith(name.folder)), name.tag)


def _tags(files: Collection[str]) -> str:
    return ", ".join(tag_of(file, files) for file in model_files(files))


def _whole(snapshot: Snapshot, file: str | None) -> Path | None:
    """The path of a model, if all its parts are cached."""
    return snapshot.folder / file if file and all(map(snapshot.has, shard_names(file))) else None


def _whole_models(snapshot: Snapshot) -> list[str]:
    return [file for file in model_files(snapshot.files()) if _whole(snapshot, file)]


def cached_snapshots(name: HubName) -> list[Snapshot]:
    """The named revision, in each cache that has it."""
    found = (find_snapshot(name.repository, name.branch, cache) for cache in gguf_caches())
    return [snapshot for snapshot in found if snapshot]


def _from_cache(name: HubName) -> Path | None:
    """The model, if it is cached and there is no doubt which file is meant."""
    for snapshot in cached_snapshots(name):
        files = snapshot.listing or (snapshot.files() if name.tag else ())
        if path := _whole(snapshot, _pick(name, files)):
            return path
    return None


def best_cached(name: HubName, error: HubError) -> Path | None:
    """The cached file that suits a name best when the hub cannot be asked. It warns if another may be meant."""
    current = cached_snapshots(name)
    for snapshot in current if name.revision else [*current, *all_snapshots(name.repository)]:
        file = _pick(name, _whole_models(snapshot))
        if not (path := _whole(snapshot, file)):
            continue
        if snapshot not in current:
            warnings.warn(f"Loading {name} from the cached commit {snapshot.commit:.7}: {error}", stacklevel=2)
        elif snapshot.listing and _pick(name, snapshot.listing) != file:
            warnings.warn(f"Loading {file}, as the usual file of {name} is not cached: {error}", stacklevel=2)
        elif name.wants_newest and not is_offline():
            warnings.warn(f"Loading the cached {name} without checking for a newer one: {error}", stacklevel=2)
        return path
    return None


def _choose(name: HubName, on_hub: Collection[str]) -> str:
    """The file that a name means. A name that means none is refused with those that would do."""
    file = _pick(name, on_hub)
    absent = [part for part in shard_names(file) if part not in on_hub] if file else []
    if file and not absent:
        return file
    if absent:
        lacking = f"file {absent[0]}"
    elif name.tag:
        lacking = f"GGUF file with the tag {name.tag}"
    else:
        lacking = f"GGUF model in {name.folder}" if name.folder else "GGUF model"
    if tags := _tags(on_hub):
        raise DrafttreeError(f"{name.repository} has no {lacking}; after the colon, give one of: {tags}.")
    if "config.json" in on_hub and name.means_gguf:
        raise DrafttreeError(f"{name.repository} has no {lacking}; for its safetensors, give just {name.repository}.")
    raise DrafttreeError(f"{name.repository} has no {lacking}; check the files on its page, or use another repository.")


def _fetch(name: HubName, check: CheckGguf) -> Path:
    snapshot, on_hub = list_files(name.repository, name.branch)
    file = _choose(name, on_hub)
    for cached in cached_snapshots(name):
        if (not name.wants_newest or cached.commit == snapshot.commit) and (path := _whole(cached, file)):
            return path
    if not _whole(snapshot, file):
        with reading_headers(name.repository):
            check(RemoteGguf(snapshot, on_hub, file))
        download(snapshot, shard_names(file))
    snapshot.set_ref(name.branch)  # Last, so that a failed update leaves the earlier commit in use.
    return snapshot.folder / file


def locate_gguf(name: HubName, check: CheckGguf) -> Path:
    """The path of a GGUF model. `check` may refuse one before it is downloaded."""
    if not name.wants_newest and (path := _from_cache(name)):
        return path
    try:
        return _fetch(name, check)
    except HubError as error:
        if not (name.wants_newest and isinstance(error, NoSuchRevision)) and (path := best_cached(name, error)):
            return path
        tags = _tags([file for snapshot in cached_snapshots(name) for file in _whole_models(snapshot)])
        others = f" The cache has: {tags}." if tags else advice_on(str(name))
        raise DrafttreeError(f"Cannot download the model {name}: {error}{others}") from error
