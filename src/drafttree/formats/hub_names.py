"""The ways to name a model on the hub: owner/repo, with a tag or a file, or as a URL."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import unquote

from drafttree.errors import DrafttreeError
from drafttree.formats.hub_cache import COMMIT

URL = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<path>[^?#]*).*", re.IGNORECASE)
PAGE = re.compile(
    r"(?P<repository>[^/:]+(?:/[^/:]+)?)/(?P<view>tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<path>.+))?"
)
TAG = re.compile(r"[\w.-]+")


@dataclass(frozen=True)
class HubName:
    """A repository, and which model in it is meant. At most one of `file`, `tag` and `folder` is set."""

    repository: str
    revision: str | None = None
    file: str = ""  # A GGUF file.
    tag: str = ""  # A quantization, such as Q4_K_M.
    folder: str = ""  # A folder of GGUF files, with a slash at its end.

    def __str__(self) -> str:
        return ":".join(filter(None, (self.repository, self.file or self.tag)))

    @property
    def means_gguf(self) -> bool:
        return bool(self.file or self.tag or self.folder)

    @property
    def branch(self) -> str:
        return self.revision or "main"

    @property
    def wants_newest(self) -> bool:
        """Whether the hub must be asked even if the model is cached, as it is when a branch is named."""
        return bool(self.revision) and not COMMIT.fullmatch(self.branch)


def _is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _inside(repository: str, path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise DrafttreeError(f"{path!r} is not a path inside {repository}; give it as the model's page lists it.")
    return PurePosixPath(path).as_posix()


def _parse_short(name: str) -> HubName:
    repository, _, selector = name.partition(":")
    if name.startswith((".", "/", "~")) or repository.count("/") > 1 or (not selector and _is_gguf(name)):
        raise DrafttreeError(
            f"There is no folder or file {name}; give a model's folder, a GGUF file, or a hub name such as owner/model."
        )
    if _is_gguf(selector):
        return HubName(repository, file=_inside(repository, selector))
    if selector and not TAG.fullmatch(selector):
        raise DrafttreeError(
            f"{selector!r} is neither a tag nor a GGUF file; give {repository}:Q4_K_M or {repository}:FILE.gguf."
        )
    return HubName(repository, tag=selector)


def _parse_url(url: str, path: str) -> HubName:
    page = PAGE.fullmatch(path)
    is_repository = re.fullmatch(r"[^/:]+(/[^/:]+)?(:.*)?", path)
    if path.startswith(("datasets/", "spaces/")) or not (page or is_repository):
        raise DrafttreeError(f"{url} is not a model's page or file; give one such as https://hf.co/owner/model.")
    if not page:
        return _parse_short(unquote(path))
    revision = unquote(page["revision"])
    name = HubName(page["repository"], None if revision == "main" else revision)  # Every copied link says main.
    if not page["path"]:
        return name
    inside = _inside(name.repository, unquote(page["path"]))
    if page["view"] == "tree":
        return replace(name, folder=f"{inside}/")
    if _is_gguf(inside):
        return replace(name, file=inside)
    if "/" in inside:
        raise DrafttreeError(f"{url} is not a GGUF file; give one, or the repository: {name.repository}.")
    return name


def parse_hub_name(text: str, revision: str | None = None) -> HubName:
    """Reads a name that is no path on this machine."""
    if url := URL.fullmatch(text):
        name = _parse_url(text, url["path"].rstrip("/"))
    elif "://" in text:
        raise DrafttreeError(f"{text} is not on huggingface.co; download the model, and give its path.")
    else:
        name = _parse_short(text)
    if revision and name.revision not in (None, revision):
        raise DrafttreeError(f"{text} names the revision {name.revision!r}, but revision is {revision!r}; give one.")
    return replace(name, revision=revision or name.revision)
