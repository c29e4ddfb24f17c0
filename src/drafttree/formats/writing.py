"""Writing files so that a kill or a full disk loses nothing that was there."""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drafttree.errors import DrafttreeError, first_line

# A file may be writable though it cannot be replaced: its folder is not writable, it is another user's, it is mounted
# into a container on its own, or its file system has no owners and modes.
CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DrafttreeError(
            f"Cannot write {path} ({error.strerror or first_line(error)}); free some space, or name another place. "
            "What was saved before is kept."
        ) from error


def write_whole(path: Path, data: bytes) -> None:
    """Writes a file of our own. Whatever happens, `path` holds either what it held before or all of `data`."""
    with writing(path):
        _replace(path, data)


def write_output(path: Path, data: bytes) -> None:
    """Writes to a path that the user named, so that a full disk leaves an earlier file as it was. Raises OSError.

    Otherwise it acts like `path.write_bytes`: it follows links, writes to pipes and devices, and keeps a file's mode
    and owner.
    """
    try:
        earlier = path.stat()
    except FileNotFoundError:
        _replace(path.resolve(), data)
        return
    if not stat.S_ISREG(earlier.st_mode):
        path.write_bytes(data)
    elif _can_replace(path, earlier):
        try:
            _replace(path.resolve(), data, earlier)
        except OSError as error:
            if error.errno not in CANNOT_REPLACE:
                raise
            _overwrite(path, data)
    else:
        _overwrite(path, data)


def _can_replace(path: Path, earlier: os.stat_result) -> bool:
    """Whether a new file could take this one's place unnoticed."""
    if earlier.st_nlink != 1 or not os.access(path, os.W_OK):
        return False
    descriptors = Path("/dev/fd").resolve()
    while path.parent.resolve() != descriptors:
        if not path.is_symlink():
            return True
        path = path.parent / path.readlink()
    return False  # Such as /dev/stdout, redirected to a file. Whoever holds it open would not see a new one.


def _replace(path: Path, data: bytes, earlier: os.stat_result | None = None) -> None:
    """Writes a new file beside `path`, with the mode and owner of `earlier`, and renames it."""
    partial = path.with_name(f".{path.name:.40}.{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if earlier:
                os.fchown(file.fileno(), earlier.st_uid, earlier.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _overwrite(path: Path, data: bytes) -> None:
    """Writes in place. The part that makes the file longer goes first, since that is what a full disk refuses."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(data[size:])
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
    with path.open("r+b") as file:
        file.write(data[:size])
        file.truncate(len(data))


def lock(descriptor: int, path: Path) -> None:
    """Keeps other runs away from an open file or folder, until it is closed or the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DrafttreeError(f"Another run is writing to {path}; wait for it, or name another --output.") from None
    except OSError:  # Some network file systems have no locks.
        pass
