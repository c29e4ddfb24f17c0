"""A trained drafter's folder.

In version 1, `config.json` holds `format`, `version`, the fields of `HeadConfig`,
and those of `TargetFingerprint` under `target`.
`model.safetensors` holds the int32 `vocabulary`, in rising order, and fp16 layers as NAME.weight and NAME.bias: `head`,
which has the target's rows for that vocabulary, and those that the kind's `shapes` lists. Its metadata's `sha256`
covers the tensors' names and bytes, in the order of the names.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import safe_open

from drafttree.errors import DamagedFile, DrafttreeError, first_line
from drafttree.formats.checkpoint import SINGLE_FILE, Checkpoint
from drafttree.formats.heads import head_kind
from drafttree.formats.writing import write_whole

FORMAT, VERSION = "drafttree-drafter", 1
REMEDY = "copy or download it again, or train another"
MOST_DEPTH = 32
LIKENESS = 0.9  # The cosine between two signatures of one model. Four-bit weights keep it above 0.99.


@dataclass(frozen=True)
class TargetFingerprint:
    name: str
    tokenizer: str  # Its fingerprint.
    width: int  # The target's hidden size.
    embedding_width: int
    has_encoder: bool
    signature: list[float]  # A few of the head's weights.

    def difference(self, other: "TargetFingerprint") -> str | None:
        """Names play no part: a renamed, quantized or lightly fine-tuned copy is the same target."""
        for field in ("tokenizer", "width", "embedding_width", "has_encoder"):
            if getattr(self, field) != getattr(other, field):
                return "another tokenizer" if field == "tokenizer" else "another shape"
        ours, theirs = np.array(self.signature), np.array(other.signature)
        alike = ours.shape == theirs.shape and ours @ theirs >= LIKENESS * np.linalg.norm(ours) * np.linalg.norm(theirs)
        return None if alike else "other weights"


@dataclass(frozen=True)
class HeadConfig:
    kind: str
    depth: int  # How far ahead it was trained to guess.
    layers: int
    target: TargetFingerprint

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "HeadConfig":
        stored = config["target"]
        target = TargetFingerprint(*(stored[field.name] for field in dataclasses.fields(TargetFingerprint)))
        depth, layers = config["depth"], config["layers"]
        sound = all(type(size) is int and 0 < size <= MOST_DEPTH for size in (depth, layers))
        if not sound or not all(type(value) is float for value in target.signature):
            raise ValueError("its depth, layers or signature is out of range")
        return cls(str(config["kind"]), depth, layers, target)


def is_drafter(config: Mapping[str, Any]) -> bool:
    """Whether it is a head, ours or a published one. A head has no tokenizer, and cannot run without its target."""
    return config.get("format") == FORMAT or head_kind(config) is not None


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].data)
    return digest.hexdigest()


def write_drafter(folder: Path, head_config: HeadConfig, tensors: Mapping[str, NDArray[Any]]) -> None:
    """One run's checkpoints all have the same config, so the folder is whole at every moment once it has one."""
    arrays = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    write_whole(folder / SINGLE_FILE, safetensors.numpy.save(arrays, {"sha256": _checksum(arrays)}))
    config = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(head_config)}
    write_whole(folder / "config.json", json.dumps(config, indent=1).encode())


def damaged(name: str, cause: str) -> DrafttreeError:
    return DrafttreeError(f"The drafter {name} is damaged ({cause}); {REMEDY}.")


def _damaged_file(checkpoint: Checkpoint, file: str, cause: str) -> DamagedFile:
    return DamagedFile(checkpoint.folder / file, f"The drafter {checkpoint.name} is damaged ({cause})", REMEDY)


def read_head_config(checkpoint: Checkpoint) -> HeadConfig:
    """Checks the weights against their checksum too."""
    name, config = checkpoint.name, checkpoint.config
    if config.get("version") != VERSION:
        raise DrafttreeError(f"The drafter {name} has format version {config.get('version')!r:.20}; upgrade drafttree.")
    try:
        head_config = HeadConfig.from_json(config)
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged_file(checkpoint, "config.json", f"config.json: {first_line(error)}") from error
    with safe_open(checkpoint.folder / SINGLE_FILE, "numpy") as file:
        expected = (file.metadata() or {}).get("sha256")
    if expected != _checksum({name: tensor.raw() for name, tensor in checkpoint.tensors.items() if tensor.count}):
        raise _damaged_file(checkpoint, SINGLE_FILE, "its weights do not match their checksum")
    return head_config
