"""The target's hidden states, computed once and kept on disk.

Three files grow side by side. Row r of `states` is what the target's head read at one position, and row r of `tokens`
is the token that came next. A row of `texts` says which rows belong together.
"""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafttree.errors import DrafttreeError
from drafttree.formats.writing import writing

Halves = NDArray[np.float16]


class Text(NamedTuple):
    """One text's rows: the encoder's output in [source, start), the prompt up to `answer`, the answer up to `end`."""

    source: int
    start: int
    answer: int
    end: int
    held_out: int


class Features(NamedTuple):
    states: Halves
    tokens: NDArray[np.int32]
    texts: list[Text]


class FeatureStore:
    def __init__(self, folder: Path, width: int, rows: int, texts: int, prompts: list[list[int]]) -> None:
        """Keeps this many rows and texts. Any others were written after the last checkpoint, and may be torn."""
        self._width, self.rows, self.texts = width, rows, texts
        self.prompts = prompts  # Those of the held-out texts.
        self.examples: set[int] = set()  # The numbers of the examples that have a text here.
        self._paths = [folder / name for name in ("states.f16", "tokens.i32", "texts.i64")]
        self.row_bytes = 2 * width + 4
        for path, size in zip(self._paths, (2 * width * rows, 4 * rows, 8 * len(Text._fields) * texts), strict=True):
            with writing(path):
                path.touch()
                if path.stat().st_size < size:
                    raise DrafttreeError(f"{path} has lost data; remove {folder.parent} and train again.")
                os.truncate(path, size)

    def add(self, source: Halves, states: Halves, tokens: list[int], prompt_rows: int, held_out: bool) -> None:
        start = self.rows + len(source)
        text = Text(self.rows, start, start + prompt_rows, start + len(states), held_out)
        arrays = np.concatenate([source, states]), np.array([0] * len(source) + tokens, "i4"), np.array(text, "i8")
        for path, array in zip(self._paths, arrays, strict=True):
            with writing(path), path.open("ab") as file:
                file.write(array.tobytes())
        self.rows, self.texts = text.end, self.texts + 1

    def sync(self) -> None:
        for path in self._paths:
            with writing(path), path.open("ab") as file:
                os.fsync(file.fileno())

    def read(self) -> Features:
        if not self.rows:
            return Features(np.zeros((0, self._width), np.float16), np.zeros(0, np.int32), [])
        states, tokens, texts = self._paths
        return Features(
            np.memmap(states, np.float16, "r", shape=(self.rows, self._width)),
            np.fromfile(tokens, np.int32),
            [Text(*row) for row in np.fromfile(texts, np.int64).reshape(self.texts, -1).tolist()],
        )
