"""Architectures, each written once over `Ops`."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from drafttree.backends.ops import CacheType, Ops
from drafttree.errors import DrafttreeError, install_hint, is_out_of_memory
from drafttree.formats.checkpoint import Checkpoint, read_checkpoint
from drafttree.formats.drafter import is_drafter
from drafttree.formats.gguf_checkpoint import read_gguf_checkpoint
from drafttree.formats.hub import locate
from drafttree.formats.hub_repair import with_repairs
from drafttree.models.base import Model
from drafttree.models.config import Unsupported
from drafttree.models.families import FAMILIES, GGUF_ARCHITECTURES, read_family
from drafttree.models.loader import Loader
from drafttree.text.loading import load_tokenizer
from drafttree.text.tokenizer import Tokenizer


def needs_adapter(config: Mapping[str, Any], backend: str) -> bool:
    """Whether a model must run through transformers. One that cannot run on this back end at all is refused.

    "auto" takes the adapter for other families, but not for a feature that one of ours lacks: that model would be
    much slower than its relatives, so its user should choose.
    """
    if is_drafter(config):
        raise DrafttreeError("The model is a trained drafter; give it as `draft`, and its target as the model.")
    try:
        read_family(config)
        return False
    except Unsupported as error:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            hint = f"Other causal models run through transformers, after {install_hint('torch')}."
            raise Unsupported(f"{error} {hint}") from None
        from drafttree.models.adapter import knows

        if not knows(config):
            raise
        if backend == "native" or (backend == "auto" and config["model_type"] in FAMILIES):
            raise Unsupported(f"{error} With backend='torch', transformers can run it.") from None
        return True


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None, backend: str = "auto") -> Checkpoint:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise DrafttreeError(f"The model is {model!r}; give a hub name such as owner/model, a folder or a GGUF file.")
    name = os.fspath(model)
    path = locate(name, revision, lambda config: is_drafter(config) or needs_adapter(config, backend))
    return read_checkpoint(name, path) if path.is_dir() else read_gguf_checkpoint(name, path, GGUF_ARCHITECTURES)


def open_target(
    model: str | os.PathLike[str], revision: str | None = None, backend: str = "auto"
) -> tuple[Checkpoint, Tokenizer]:
    """A model's checkpoint and tokenizer. Damaged files in the hub's cache are downloaded again."""

    def read() -> tuple[Checkpoint, Tokenizer]:
        checkpoint = open_checkpoint(model, revision, backend)
        if not checkpoint.is_gguf:
            needs_adapter(checkpoint.config, backend)  # Refuses a drafter as such, before its lack of a tokenizer.
        return checkpoint, load_tokenizer(checkpoint)

    return with_repairs(read)


def load_model(checkpoint: Checkpoint, ops: Ops, format: str | None = None, kv_cache: CacheType | None = None) -> Model:
    try:
        if not checkpoint.is_gguf and needs_adapter(checkpoint.config, ops.backend):
            from drafttree.models.adapter import load_adapted

            return load_adapted(checkpoint, ops)  # type: ignore[arg-type]
        family = read_family(checkpoint.config)
        return family.build(Loader(checkpoint, ops, format, family.prefix, family.ignored, kv_cache))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise DrafttreeError(
            f"Memory ran out while loading {checkpoint.name}; use a smaller model or quantized weights."
        ) from error
