"""Requests to the hub, with a reason and a remedy for each way that they fail."""

import glob
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.hub_cache import COMMIT, Snapshot, cache_folder


class HubError(DrafttreeError):
    """A failed request. Its text is the end of a sentence: the reason, and then the remedy."""


class NoSuchRevision(HubError):
    """The repository exists, but not this branch, tag or commit."""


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


def list_files(repository: str, revision: str) -> tuple[Snapshot, set[str]]:
    """The commit that a branch, tag or commit names on the hub, and the names of its files."""
    with _request(revision):
        from huggingface_hub import HfApi, constants

        api = HfApi()
        commit = api.model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        if not commit or not COMMIT.fullmatch(commit):
            raise ValueError(f"its answer names the commit {commit!r}")
        return Snapshot(repository, commit), set(api.list_repo_files(repository, revision=commit))


def download(snapshot: Snapshot, files: Collection[str], again: bool = False) -> None:
    """Fetches those of `files` that the snapshot lacks. With `again`, their blobs in the cache are not reused."""
    patterns = [glob.escape(file) for file in files if not snapshot.has(file)]
    if not patterns:
        return
    with _request(snapshot.commit):
        from huggingface_hub import snapshot_download

        snapshot_download(snapshot.repository, revision=snapshot.commit, allow_patterns=patterns, force_download=again)
        if lacking := [file for file in files if not snapshot.has(file)]:  # Offline, the client returns what it has.
            raise ConnectionError(f"{lacking[0]} did not arrive")
