"""A corpus on its way from the user's files to tokens, in bounded memory."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import read_corpus

MAX_CORPUS_BYTES = 200_000_000  # For all files together.
PIECE_CHARACTERS = 32_000  # The tokenizer takes about a hundred times the memory of the text that it is given.

# Matches up to the last place where a word ends and white space begins. Tokens seldom span such a place.
UP_TO_LAST_GAP = re.compile(r".*\w(?=\s)", re.DOTALL)


def read_texts(paths: Sequence[Path]) -> Iterator[str]:
    """The texts of the files, with one file in memory at a time. Sizes are checked before any file is read."""
    size = 0
    for path in paths:
        size += _file_size(path)
        _check_size(path, size)
    characters = 0  # A pipe has no size, and a workbook holds more than its size.
    for path in paths:
        texts = read_corpus(path)
        characters += sum(map(len, texts))
        _check_size(path, characters)
        yield from texts
        del texts


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will say what is wrong.
        return 0


def _check_size(path: Path, size: int) -> None:
    if size > MAX_CORPUS_BYTES:
        raise DrafttreeError(
            f"With {path}, the corpus has {size:,} bytes, and the limit is {MAX_CORPUS_BYTES // 10**6} MB; "
            "give fewer or smaller files, keeping the texts that answers are likeliest to repeat."
        )


def split_text(text: str) -> Iterator[str]:
    """Pieces that are small enough to tokenize, cut after a word where possible.

    A cut may change the tokens next to it. That can cost a guess, and cannot change the output.
    """
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        end = start + PIECE_CHARACTERS
        if gap := UP_TO_LAST_GAP.match(text, start + PIECE_CHARACTERS // 2, end):
            end = gap.end()
        yield text[start:end]
        start = end
    yield text[start:]
