"""Hugging Face's cache on disk, read without the client, whose HTTP stack is slow to import.

A repository's folder holds:

    refs/BRANCH             the commit that the branch was last seen at
    snapshots/COMMIT/FILE   a link to blobs/HASH, for each file that was downloaded
    trees/COMMIT.json       the list of the commit's files, which only newer clients write
    .no_exist/COMMIT/FILE   a mark that the commit has no such file
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from drafttree.errors import DrafttreeError
from drafttree.formats.writing import write_whole

COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser().absolute()


def gguf_caches() -> list[Path]:
    """The caches that may hold GGUF files. llama.cpp uses the hub's own, unless LLAMA_CACHE names another."""
    other = os.environ.get("LLAMA_CACHE")
    return [cache_folder(), Path(other).absolute()] if other else [cache_folder()]


def _root(cache: Path, repository: str) -> Path:
    return cache / "--".join(["models", *repository.split("/")])


@dataclass(frozen=True)
class Snapshot:
    """What a cache holds of one commit of a repository."""

    repository: str
    commit: str
    cache: Path = field(default_factory=cache_folder)

    @property
    def _root(self) -> Path:
        return _root(self.cache, self.repository)

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / self.commit

    def files(self) -> list[str]:
        """The files that are here."""
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    @cached_property
    def listing(self) -> set[str] | None:
        """The commit's files on the hub, or None if the cache does not say."""
        try:
            return set(json.loads((self._root / "trees" / f"{self.commit}.json").read_bytes())["files"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _absent_mark(self, file: str) -> Path:
        return self._root / ".no_exist" / self.commit / file

    def is_on_hub(self, file: str) -> bool | None:
        """Whether the commit has this file, or None if the cache does not say."""
        if self.listing is not None:
            return file in self.listing
        return False if self._absent_mark(file).exists() else None

    def missing(self, files: Iterable[str]) -> list[str]:
        """Those of `files` that are not here, and that the commit has or may have."""
        return [file for file in files if not self.has(file) and self.is_on_hub(file) is not False]

    def mark_absent(self, files: Iterable[str]) -> None:
        """Records that the commit lacks these files, so that no later load asks the hub for them."""
        with suppress(OSError):  # A cache may be read-only.
            for mark in map(self._absent_mark, files):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def set_ref(self, revision: str) -> None:
        """Makes this the cached commit of a branch or tag."""
        if find_snapshot(self.repository, revision) == self or COMMIT.fullmatch(revision):
            return
        ref = self._root / "refs" / revision
        with suppress(OSError, DrafttreeError):  # A cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_whole(ref, self.commit.encode())

    def matches_hash(self, file: str) -> bool | None:
        """Whether a file has the bytes that the hub sent, or None if that cannot be told. It reads the whole file.

        A blob is named by its SHA-256 if it is in LFS, and otherwise by git's hash.
        """
        path = self.folder / file
        try:
            expected = path.readlink().name
            if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", expected):
                return None
            git_header = b"blob %d\0" % path.stat().st_size
            digest = hashlib.sha256() if len(expected) == 64 else hashlib.sha1(git_header, usedforsecurity=False)
            with path.open("rb") as stream:
                while chunk := stream.read(1 << 20):
                    digest.update(chunk)
        except OSError:
            return None
        return digest.hexdigest() == expected


def find_snapshot(repository: str, revision: str, cache: Path | None = None) -> Snapshot | None:
    """The cached snapshot for a branch, tag or commit."""
    cache = cache or cache_folder()
    ref = _root(cache, repository) / "refs" / revision
    try:
        commit = revision if COMMIT.fullmatch(revision) else ref.read_text().strip()
        snapshot = Snapshot(repository, commit, cache)
        return snapshot if commit and snapshot.folder.is_dir() else None
    except (OSError, ValueError):
        return None


def all_snapshots(repository: str) -> list[Snapshot]:
    """Every commit of a repository in `gguf_caches`, the last one to be written first."""
    snapshots: list[Snapshot] = []
    for cache in gguf_caches():
        with suppress(OSError, ValueError):
            commits = filter(COMMIT.fullmatch, os.listdir(_root(cache, repository) / "snapshots"))
            snapshots += [Snapshot(repository, commit, cache) for commit in commits]
    return sorted(snapshots, key=lambda snapshot: -snapshot.folder.lstat().st_mtime)


def snapshot_of(path: Path) -> tuple[Snapshot, str] | None:
    """The snapshot that a path lies in, and the file's name within it. None for a path outside the cache."""
    if not path.absolute().is_relative_to(cache_folder()):
        return None
    inside = path.absolute().relative_to(cache_folder())
    match = re.fullmatch(r"models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)", inside.as_posix())
    if not match or ".." in inside.parts:
        return None
    return Snapshot(match[1].replace("--", "/"), match[2]), match[3]
