"""Finds damaged files in the hub's cache, and downloads them again."""

import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import jinja2

from drafttree.errors import DamagedFile, DrafttreeError, first_line
from drafttree.formats import hub_client
from drafttree.formats.checkpoint import read_json, read_text
from drafttree.formats.hub_cache import Snapshot, snapshot_of

T = TypeVar("T")

GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # Transformers adds it to jinja.


def _check_template(path: Path) -> None:
    source = read_text(path)
    if not source or "\0" in source:
        raise DamagedFile(path, f"{path} holds no template")
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(GENERATION_TAG.sub("", source))
    except (jinja2.TemplateError, RecursionError) as error:
        raise DamagedFile(path, f"{path} is not a valid template ({first_line(error)})") from error


def check_small_files(snapshot: Snapshot, files: Iterable[str]) -> None:
    """Compares JSON files and templates with their hashes. Weights are too large to hash on every load.

    People edit these files in the cache, so one that differs counts as damaged only if it does not parse.
    """
    hashes = {file: snapshot.matches_hash(file) for file in files if snapshot.has(file)}
    for file, matches in hashes.items():
        if not matches:
            parse = _check_template if file.endswith(".jinja") else read_json
            parse(snapshot.folder / file)
    for file, matches in hashes.items():
        if matches is False:
            warnings.warn(
                f"The cached {file} of {snapshot.repository} differs from the hub's, and is used as it is; "
                f"to get the original, delete {(snapshot.folder / file).resolve()}.",
                stacklevel=2,
            )


def _download_again(snapshot: Snapshot, file: str, damage: DamagedFile) -> None:
    subject = f"The cached {file} of {snapshot.repository} is damaged"
    try:
        _, on_hub = hub_client.list_files(snapshot.repository, snapshot.commit)
        if file not in on_hub:
            raise damage
        warnings.warn(f"{subject}; downloading it again.", stacklevel=2)
        damage.path.unlink(missing_ok=True)
        hub_client.download(snapshot, [file], again=True)
    except hub_client.HubError as error:
        raise DrafttreeError(f"{subject}, and cannot be downloaded again: {error}") from error
    except OSError as error:
        raise DrafttreeError(
            f"{subject}, and cannot be replaced ({first_line(error)}); set HF_HUB_CACHE to a writable folder."
        ) from error


def with_repairs(read: Callable[[], T]) -> T:
    """Calls `read`. Each time it meets a damaged file in the cache, downloads that file again and calls it anew."""
    repaired: set[Path] = set()
    while True:
        try:
            return read()
        except DamagedFile as damage:
            found = snapshot_of(damage.path)
            if found is None:
                raise
            snapshot, file = found
            if damage.path in repaired or snapshot.matches_hash(file):
                raise DrafttreeError(
                    f"{damage.problem}. The hub's own copy is the same; "
                    "use another revision ('main' is the newest) or another model."
                ) from damage
            _download_again(snapshot, file, damage)
            repaired.add(damage.path)
