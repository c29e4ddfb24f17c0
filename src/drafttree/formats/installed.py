"""The models on this machine, and their short names: those in the hub's cache, in Ollama's store and in LM Studio's."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from drafttree.errors import DrafttreeError
from drafttree.formats import ollama_store
from drafttree.formats.checkpoint import read_json, weight_files
from drafttree.formats.gguf import shard_names
from drafttree.formats.gguf_tags import LAST_WORD, model_files, tag_of
from drafttree.formats.hub_cache import Snapshot, all_snapshots, cache_folder, find_snapshot, gguf_caches

HUB, OLLAMA, LM_STUDIO = "hub", "Ollama", "LM Studio"
CHAT_ENDING = re.compile(r"-(instruct|it|chat)(?=:|$)", re.IGNORECASE)


@dataclass(frozen=True)
class InstalledModel:
    name: str  # The full name, which is a path where the store has no names.
    short_name: str
    source: str
    path: Path  # Its folder, or its first GGUF file.
    size_bytes: int
    aliases: tuple[str, ...] = ()  # Further short names.


def _size(files: Iterable[Path]) -> int | None:
    """The bytes of all these files, or None if one is missing."""
    try:
        return sum(file.stat().st_size for file in files)
    except OSError:
        return None


def _gguf_model(name: str, source: str, repository: str, tag: str, path: Path) -> Iterator[InstalledModel]:
    """Nothing, unless all parts are there. The short name of owner/Model-GGUF's Q8_0 file is Model:Q8_0."""
    whole = repository.rpartition("/")[2]
    model = re.sub(r"[-_.]gguf$", "", whole, flags=re.IGNORECASE)
    if size := _size(path.with_name(part) for part in shard_names(path.name)):
        aliases = (f"{whole}:{tag}", path.stem, model, whole)
        yield InstalledModel(name, f"{model}:{tag}", source, path, size, aliases)


def _in_snapshot(snapshot: Snapshot, is_current: bool) -> Iterator[InstalledModel]:
    """A hub name means the commit of `main`, so a model of any other goes by its path."""
    repository, folder = snapshot.repository, snapshot.folder
    with suppress(DrafttreeError):  # A damaged index of shards.
        if snapshot.has("config.json") and (size := _size(folder / file for file in weight_files(folder))):
            name = repository if is_current and snapshot.cache == cache_folder() else str(folder)
            yield InstalledModel(name, repository.rpartition("/")[2], HUB, folder, size)
    files = snapshot.files()
    for file in model_files(files):
        tag = tag_of(file, snapshot.listing or files)
        name = f"{repository}:{tag}" if is_current else str(folder / file)
        yield from _gguf_model(name, HUB, repository, tag, folder / file)


def _in_hub_cache() -> Iterator[InstalledModel]:
    folders = (folder.name for cache in gguf_caches() for folder in cache.glob("models--*"))
    for repository in sorted({folder.removeprefix("models--").replace("--", "/") for folder in folders}):
        current = [snapshot for cache in gguf_caches() if (snapshot := find_snapshot(repository, "main", cache))]
        newest: dict[str, InstalledModel] = {}
        for snapshot in (*current, *all_snapshots(repository)):
            for model in _in_snapshot(snapshot, snapshot in current):
                newest.setdefault(model.short_name, model)
        yield from newest.values()


def _in_ollama() -> Iterator[InstalledModel]:
    for name, manifest in sorted(ollama_store.list_models().items()):
        with suppress(DrafttreeError):  # A damaged manifest.
            path = ollama_store.read_manifest(name, manifest).layers.get("model")
            if path and (size := _size([path])):
                short_name = name.removesuffix(f":{ollama_store.TAG}")
                aliases = (name, name.rpartition(":")[0])
                yield InstalledModel(ollama_store.PREFIX + name, short_name, OLLAMA, path, size, aliases)


def _lm_studio_folders() -> list[Path]:
    """Those that hold PUBLISHER/REPOSITORY/FILE. LM Studio had its home in ~/.cache at first."""
    homes = [Path(os.path.expanduser(home)) for home in ("~/.lmstudio", "~/.cache/lm-studio")]
    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(DrafttreeError, OSError):
            if isinstance(chosen := read_json(home / "settings.json", optional=True).get("downloadsFolder"), str):
                folders.append(Path(os.path.expanduser(chosen)))
    return list(dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder)))


def _in_lm_studio() -> Iterator[InstalledModel]:
    for folder in _lm_studio_folders():
        for path in map(Path, model_files(map(str, folder.glob("*/*/**/*.gguf")))):
            tag = match["tag"] if (match := LAST_WORD.search(path.name)) else path.name
            yield from _gguf_model(str(path), LM_STUDIO, path.relative_to(folder).parts[1], tag, path)


def installed_models() -> list[InstalledModel]:
    """Every model whose weights are all here. No header is read, and no request is made."""
    return [*_in_hub_cache(), *_in_ollama(), *_in_lm_studio()]


def _spellings(model: InstalledModel) -> list[list[str]]:
    """The names that a model answers to, in ranks. A name means the models that have it in the earliest rank."""
    plain = [CHAT_ENDING.sub("", name) for name in (model.short_name, *model.aliases)]
    return [[model.name], [model.short_name], list(model.aliases), plain[:1], plain[1:]]


def answering_to(name: str, models: Sequence[InstalledModel]) -> list[InstalledModel]:
    ranks: dict[int, list[InstalledModel]] = {}
    for model in models:
        for rank, spellings in enumerate(_spellings(model)):
            if name.lower() in map(str.lower, spellings):
                ranks.setdefault(rank, []).append(model)
    return ranks[min(ranks)] if ranks else []


def shortest_name(model: InstalledModel, models: Sequence[InstalledModel]) -> str:
    """Its short name if that means it alone, or else its full name."""
    is_unique = _may_be_short(model.short_name) and answering_to(model.short_name, models) == [model]
    return model.short_name if is_unique else model.name


def _may_be_short(name: str) -> bool:
    return "/" not in name and not ollama_store.is_ollama_name(name) and not os.path.exists(os.path.expanduser(name))


def full_name(name: str) -> str:
    """The name or path that a short name stands for. Any other name is returned as it is."""
    models = answering_to(name, installed_models()) if _may_be_short(name) else []
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise DrafttreeError(f"{name} is the short name of {len(models)} models here; give one of: {names}.")
    return models[0].name if models else name


def advice_on(name: str) -> str:
    """What to add to the error for a name that was not found, if it may have been meant as a short one."""
    if not _may_be_short(name):
        return ""
    models = installed_models()
    names = {model.short_name.lower(): shortest_name(model, models) for model in models}
    if close := get_close_matches(name.lower(), names):
        return f" On this machine: {', '.join(names[each] for each in close)}."
    return " A name on the hub is owner/model, and `drafttree models` lists those on this machine."
