"""Picks a GGUF file from a repository's listing by its tag, such as Q4_K_M, under llama.cpp's rules."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from drafttree.formats.gguf import shard_names

COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")  # In the names of files that are no target.
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
LAST_WORD = re.compile(r"(?P<tag>(?:UD-)?\w+)(?:-\d{5}-of-\d{5})?\.gguf$")


def model_files(files: Iterable[str]) -> list[str]:
    """One file for each GGUF model among `files`, in order. A split model is given by its first part."""
    first_parts = (file for file in files if file.endswith(".gguf") and shard_names(file)[0] == file)
    return sorted(file for file in first_parts if not any(word in PurePosixPath(file).name for word in COMPANIONS))


def pick_file(files: Iterable[str], tag: str = "") -> str | None:
    """The first model whose path has the tag, in any case, before a dot or a dash. No tag means the usual one."""
    models = model_files(files)
    is_default = tag.lower() in ("", "latest")
    for wanted in DEFAULT_TAGS if is_default else [tag]:
        for file in models:
            if re.search(re.escape(wanted) + "[.-]", file, re.IGNORECASE):
                return file
    return models[0] if models and is_default else None


def tag_of(file: str, files: Collection[str]) -> str:
    """What to write after "owner/repo:" to get this file: its tag or, if that picks another file, its path."""
    match = LAST_WORD.search(file)
    return match["tag"] if match and pick_file(files, match["tag"]) == file else file
