"""What published heads share."""

from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Ids
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import INDEX_TYPES
from drafttree.models.decoder import Decoder


class Target(NamedTuple):
    """The model that a head is loaded for."""

    model: Decoder
    checkpoint: Checkpoint


def read_draft_tokens(checkpoint: Checkpoint, vocab_size: int) -> Ids | None:
    """The token of each row of the output head, or None if row i is token i."""
    tensor = checkpoint.tensors.get("d2t")
    if tensor is None:
        return None
    tokens = np.zeros(0, np.int64)
    if tensor.dtype in INDEX_TYPES and len(tensor.shape) == 1 and tensor.count:
        stored = np.array(tensor.raw().view(f"i{INDEX_TYPES[tensor.dtype]}"), np.int64)
        tokens = stored if checkpoint.is_gguf else stored + np.arange(len(stored))  # Safetensors hold offsets.
    if not len(tokens) or tokens.min() < 0 or tokens.max() >= vocab_size or len(np.unique(tokens)) < len(tokens):
        raise DrafttreeError(
            f"The d2t of {checkpoint.name} does not name distinct tokens below {vocab_size}; download the head again."
        )
    return None if np.array_equal(tokens, np.arange(vocab_size)) else tokens.astype(np.int32)
