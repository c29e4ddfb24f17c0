"""Turns the bytes of a user's file or pipe into text."""

import math
import warnings
from pathlib import Path

from drafttree.errors import DrafttreeError

# In order of preference. The library's own ranking goes by language, and takes some valid UTF-8 for another encoding.
PREFERRED = ("utf_32", "utf_16", "utf_8", "ascii", "cp1252")
WITHOUT_MARK = ("utf_16_le", "utf_16_be")
MOST_CHAOS = 0.5  # charset-normalizer's measure of garbled text. Russian or Japanese read as cp1252 is above it.


def decode(data: bytes, name: str) -> str:
    """The text of Unicode or Windows-1252 bytes. `name` says in messages where they came from."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=[*PREFERRED, *WITHOUT_MARK], threshold=math.inf, preemptive_behaviour=False)
    texts = [match for match in matches if "\0" not in str(match)]
    preferred = [match for encoding in PREFERRED for match in texts if encoding in match.could_be_from_charset]
    match = next(iter(preferred or texts), None)
    is_certain = match is not None and (match.bom or match.encoding in ("utf_8", "ascii"))
    if match is None or not (is_certain or match.chaos <= MOST_CHAOS):
        raise DrafttreeError(f"{name} is not text in Unicode or Windows-1252, or has zero bytes; save it as UTF-8.")
    if not is_certain:
        warnings.warn(
            f"{name} is not UTF-8, and is read as {match.encoding}. If its letters come out wrong, save it as UTF-8.",
            stacklevel=2,
        )
    return str(match)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DrafttreeError(f"Cannot read {path} ({error.strerror}); give a file that exists.") from error


def read_text(path: Path) -> str:
    """A file's text, with newlines for line ends and without byte order marks."""
    text = decode(read_bytes(path), str(path)).replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # Files that were joined have a mark in each part.
