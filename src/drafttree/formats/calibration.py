"""The calibration file: a safetensors file of int32 arrays.

Version 1 has the metadata `format`, `version`, `model`, `tokenizer` (a fingerprint) and `sha256` (of the arrays'
shapes and bytes, in the order below), and these arrays:

    vocabulary  the kept token ids, most wanted first
    ngrams      [n, 4]: two tokens of history (-1 for none), a token, and its count
    corpus      generated tokens, with -1 after each text
    order       the corpus's positions, sorted by the 32 tokens before each, nearest first
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.writing import write_whole

FORMAT, VERSION = "drafttree-calibration", 1
ARRAYS = ("vocabulary", "ngrams", "corpus", "order")


@dataclass(frozen=True)
class Calibration:
    model: str
    tokenizer: str
    vocabulary: NDArray[np.int32]
    ngrams: NDArray[np.int32]
    corpus: NDArray[np.int32]
    order: NDArray[np.int32]

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name in ARRAYS:
            array = getattr(self, name)
            digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.hexdigest()

    def is_sound(self) -> bool:
        arrays = [getattr(self, name) for name in ARRAYS]
        return bool(
            [(array.dtype, array.shape[1:], array.ndim) for array in arrays]
            == [(np.int32, (), 1), (np.int32, (4,), 2), (np.int32, (), 1), (np.int32, (), 1)]
            and len(self.vocabulary)
            and self.vocabulary.min() >= 0
            and (self.ngrams >= [-1, -1, 0, 1]).all()
            and (self.corpus >= -1).all()
            and ((self.order >= 0) & (self.order < len(self.corpus))).all()
            and (self.corpus[self.order] >= 0).all()
        )


def write_calibration(path: Path, calibration: Calibration) -> None:
    metadata = {"format": FORMAT, "version": str(VERSION), "sha256": calibration.checksum()}
    metadata.update(model=calibration.model, tokenizer=calibration.tokenizer)
    write_whole(path, safetensors.numpy.save({name: getattr(calibration, name) for name in ARRAYS}, metadata))


def read_calibration(path: Path, tokenizer: str, vocab_size: int) -> Calibration:
    """Refuses a file that is damaged, or that was made for another tokenizer than the one with this fingerprint."""
    remedy = "make one with `drafttree calibrate`."
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise DrafttreeError(f"{path} is not a calibration file; {remedy}")
            if metadata["version"] != str(VERSION):
                raise DrafttreeError(f"{path} has format version {metadata['version']!r:.20}; upgrade drafttree.")
            calibration = Calibration(metadata["model"], metadata["tokenizer"], *map(file.get_tensor, ARRAYS))
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise DrafttreeError(
            f"The calibration file {path} is missing or damaged ({first_line(error)}); {remedy}"
        ) from error
    if calibration.checksum() != metadata.get("sha256") or not calibration.is_sound():
        raise DrafttreeError(f"The calibration file {path} is damaged; {remedy}")
    highest = max(calibration.corpus.max(initial=0), calibration.ngrams[:, :-1].max(initial=0))
    if calibration.tokenizer != tokenizer or highest >= vocab_size:
        raise DrafttreeError(f"{path} was made for {calibration.model!r:.80}, which has another tokenizer; {remedy}")
    return calibration
