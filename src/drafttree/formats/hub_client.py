"""Requests to the hub, with a reason and a remedy for each way that they fail."""

import glob
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.hub_cache import COMMIT, Snapshot, cache_folder


class HubError(DrafttreeError):
    """A failed request. Its text is the end of a sentence: the reason, and then the remedy."""


class NoSuchRevision(HubError):
    """The repository exists, but not this branch, tag or commit."""


class NoRanges(HubError):
    """A mirror that does not serve parts of files."""


def is_offline() -> bool:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    return HF_HUB_OFFLINE


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(error: Exception, revision: str) -> HubError:
    from huggingface_hub import errors

    # The client wraps the hub's answer in errors of its own.
    answer = next((cause for cause in _causes(error) if isinstance(cause, errors.HfHubHTTPError)), None)
    if isinstance(answer, errors.GatedRepoError):
        return HubError("it is gated; accept its terms on its page, and set HF_TOKEN to a token of that account.")
    if isinstance(answer, errors.RepositoryNotFoundError):
        return HubError("the hub has no such model; check the name, or set HF_TOKEN if it is private.")
    if isinstance(answer, errors.RevisionNotFoundError):
        return NoSuchRevision(f"it has no revision {revision!r}; give 'main', or another branch, tag or commit.")
    if answer is not None:
        status = answer.response.status_code
        if status in (401, 403, 404):  # A mirror may leave out the hub's error codes.
            return HubError(f"the hub answered {status} for {revision!r}; check the name, the revision and HF_TOKEN.")
        return HubError(f"the hub answered {status}; try again later.")
    if isinstance(error, errors.HFValidationError):
        return HubError("that is not a valid name on the hub; give owner/model, a folder or a GGUF file.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return HubError(
            f"{cache_folder()} cannot be written ({error.strerror}); set HF_HUB_CACHE to a writable folder with room."
        )
    return HubError(f"the hub cannot be reached ({first_line(error):.200}); check your connection, and try again.")


@contextmanager
def _request(revision: str) -> Iterator[None]:
    if is_offline():
        raise HubError("HF_HUB_OFFLINE is set; unset it for one run with a connection.")
    try:
        yield
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        raise _explain(error, revision) from error


def list_files(repository: str, revision: str) -> tuple[Snapshot, dict[str, int]]:
    """The commit that a branch, tag or commit names on the hub, and the bytes of each of its files."""
    with _request(revision):
        from huggingface_hub import HfApi, constants
        from huggingface_hub.hf_api import RepoFile

        api = HfApi()
        commit = api.model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        if not commit or not COMMIT.fullmatch(commit):
            raise ValueError(f"its answer names the commit {commit!r}")
        entries = api.list_repo_tree(repository, revision=commit, recursive=True)
        return Snapshot(repository, commit), {file.path: file.size for file in entries if isinstance(file, RepoFile)}


def read_range(snapshot: Snapshot, file: str, start: int, stop: int) -> bytes:
    """Part of a file on the hub. The answer is streamed, so that a server that sends all of it can be hung up on."""
    with _request(snapshot.commit):
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(snapshot.repository, file, revision=snapshot.commit)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        session: Any = get_session()
        is_httpx = callable(session.stream)  # Clients before 1.0 use requests.
        with session.stream("GET", url, **options) if is_httpx else session.get(url, stream=True, **options) as answer:
            status = answer.status_code
            if status == 206 or (status == 200 and answer.headers.get("Content-Length") == str(stop - start)):
                data: bytes = answer.read() if is_httpx else answer.content
                if len(data) != stop - start:
                    raise ConnectionError(f"{len(data)} of {stop - start} bytes of {file} arrived")
                return data
            if status not in (400, 416, 501):
                hf_raise_for_status(answer)
    raise NoRanges(f"the hub answered {status} to a request for part of a file.")


@contextmanager
def _passing_bars() -> Iterator[Any]:
    """A class of progress bars that are erased at the end. The client's own stay open, and write over later output."""
    from huggingface_hub.utils.tqdm import tqdm

    with ExitStack() as bars:

        class PassingBar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]
                bars.callback(self.close)

        yield PassingBar


def download(snapshot: Snapshot, files: Collection[str], again: bool = False) -> None:
    """Fetches those of `files` that the snapshot lacks. With `again`, their blobs in the cache are not reused."""
    patterns = [glob.escape(file) for file in files if not snapshot.has(file)]
    if not patterns:
        return
    with _request(snapshot.commit):
        from huggingface_hub import snapshot_download

        with _passing_bars() as bar:
            snapshot_download(
                snapshot.repository,
                revision=snapshot.commit,
                allow_patterns=patterns,
                force_download=again,
                tqdm_class=bar,
            )
        if lacking := [file for file in files if not snapshot.has(file)]:  # Offline, the client returns what it has.
            raise ConnectionError(f"{lacking[0]} did not arrive")
