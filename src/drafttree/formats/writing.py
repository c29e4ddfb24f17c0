"""Writing files so that a kill or a full disk loses nothing that was there."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drafttree.errors import DrafttreeError, first_line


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
    """Whatever happens, `path` holds either what it held before or all of `data`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def lock(descriptor: int, path: Path) -> None:
    """Keeps other runs away from an open file or folder, until it is closed or the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DrafttreeError(f"Another run is writing to {path}; wait for it, or name another --output.") from None
    except OSError:  # Some network file systems have no locks.
        pass
