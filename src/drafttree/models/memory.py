"""The memory that a model's weights will take, from its tensors' names and shapes alone."""

import re

from rich.filesize import decimal

from drafttree.backends.ops import Ops
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import BLOCKS, StoredTensor, join_mxfp4
from drafttree.models.families import read_family
from drafttree.models.loader import MAPPED, SENSITIVE, format_of


class TooLarge(DrafttreeError):
    """A model whose weights need more memory than is free."""

    def __init__(self, name: str, needed_bytes: int, free_bytes: int, remedy: str) -> None:
        super().__init__(name, needed_bytes, free_bytes, remedy)
        self.name = name
        self.needed_bytes = needed_bytes
        self.free_bytes = free_bytes
        self.remedy = remedy

    def __str__(self) -> str:
        return (
            f"{self.name} needs {decimal(self.needed_bytes)} for its weights, and {decimal(self.free_bytes)} of memory "
            f"is free; {self.remedy}, or free some memory."
        )


def _held_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The tensors that loading copies into memory: not those that the family skips, or leaves mapped."""
    family = read_family(checkpoint.config)
    patterns = (family.ignored, MAPPED)
    held = {
        name: tensor
        for name, tensor in join_mxfp4(checkpoint.tensors).items()
        if tensor.dtype in BLOCKS and not any(re.search(pattern, name) for pattern in patterns)
    }
    if getattr(family, "tied", False) and (head := held.get("lm_head.weight")):
        embeddings = (tensor for name, tensor in held.items() if tensor is not head and SENSITIVE.search(name))
        if any(tensor.shape == head.shape for tensor in embeddings):  # The head is a copy, which is dropped.
            del held["lm_head.weight"]
    return held


def check_family_fits(checkpoint: Checkpoint, ops: Ops, format: str | None) -> None:
    """Refuses a model of one of our families that cannot fit, and names the formats in which it would."""
    tensors = _held_tensors(checkpoint)
    ops.tune(sum(tensor.count for tensor in tensors.values()))  # The layout decides how many bits bf16 takes.

    def bytes_as(format: str | None) -> int:
        return sum(ops.weight_bytes(tensor, format_of(name, format)) for name, tensor in tensors.items())

    needed = bytes_as(format)
    free = ops.free_bytes()
    if needed <= free:
        return
    sizes = {each: bytes_as(each) for each in ops.formats}
    if fitting := [f"weights={each!r} ({decimal(size)})" for each, size in sizes.items() if size <= free]:
        remedy = f"use {' or '.join(fitting)}"
    elif ops.formats:
        remedy = "use a smaller model"
    else:
        remedy = "use a smaller model or the native back end, which can keep weights quantized"
    raise TooLarge(checkpoint.name, needed, free, remedy)
