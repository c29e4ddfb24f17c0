"""Standard input, which may hold text for us, or be a pipe that a parent process left open and never writes to."""

import fcntl
import os
import select
import stat
import sys
import termios
import warnings
from pathlib import Path

from drafttree.cli.output import note
from drafttree.formats.decoding import decode

PATIENCE_SECONDS = 2.0  # For the first byte of a pipe that the user did not ask us to read.
NO_STDIN = "--no-stdin leaves it alone"


def _redirected() -> int | None:
    """Its descriptor if it is a pipe, a socket or a file. None if it is a terminal, /dev/null or closed."""
    try:
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
    except (AttributeError, OSError, ValueError):
        return None
    return descriptor if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode) else None


def _is_ready(descriptor: int, seconds: float) -> bool:
    return bool(select.select([descriptor], [], [], seconds)[0])


def _has_ended(descriptor: int) -> bool:
    """Whether nothing is left in it, and nothing can come. This consumes nothing."""
    return _is_ready(descriptor, 0) and not any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))


def read_all() -> str:
    """Its text, however long that takes to come."""
    return decode(sys.stdin.buffer.read(), "Standard input") if sys.stdin else ""


def read_piped() -> str:
    """Its text, if some is there or begins to come soon."""
    descriptor = _redirected()
    if descriptor is None or _has_ended(descriptor):
        return ""
    if stat.S_ISREG(os.fstat(descriptor).st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR):
        # As in `while read line; do drafttree generate "$line"; done < prompts.txt`.
        warnings.warn(
            "Another program has begun to read standard input, so it is left alone. --stdin reads it.", stacklevel=2
        )
        return ""
    if not _is_ready(descriptor, PATIENCE_SECONDS):
        warnings.warn(
            f"Nothing has come on standard input, so it is left out. --stdin waits for it; {NO_STDIN}.", stacklevel=2
        )
        return ""
    if not _has_ended(descriptor):
        note(f"Reading standard input to its end; {NO_STDIN}.")
    return read_all()


def prompt_file(path: Path | None, flag: str) -> Path | None:
    """The file that `flag` names, where `-` is standard input. Warns of piped text that goes unread."""
    if path == Path("-"):
        return Path("/dev/stdin")
    descriptor = _redirected()
    if descriptor is None or _has_ended(descriptor):
        return path
    if not (path and path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))):
        warnings.warn(f"Standard input is not read. To take the prompts from it, give `{flag} -`.", stacklevel=2)
    return path
