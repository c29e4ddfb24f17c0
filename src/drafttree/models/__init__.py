"""Architectures, each written once over `Ops`."""

import os

from drafttree.backends.ops import Ops
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint, read_checkpoint
from drafttree.formats.gguf_checkpoint import read_gguf_checkpoint
from drafttree.formats.hub import locate
from drafttree.models.base import Model
from drafttree.models.config import parse_config
from drafttree.models.llama import Llama


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise DrafttreeError(f"The model is {model!r}; give a hub name such as owner/model, a folder or a GGUF file.")
    name = os.fspath(model)
    path = locate(name, revision, parse_config)
    return read_checkpoint(name, path) if path.is_dir() else read_gguf_checkpoint(name, path)


def load_model(checkpoint: Checkpoint, ops: Ops, format: str | None = None) -> Model:
    try:
        return Llama(checkpoint, ops, format)
    except MemoryError as error:
        raise DrafttreeError(
            f"Memory ran out while loading {checkpoint.name}; use a smaller model or quantized weights."
        ) from error
