"""Architectures, each written once over `Ops`."""

import importlib.util
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from drafttree.backends.ops import CacheType, Ops
from drafttree.errors import DrafttreeError, install_hint, is_out_of_memory
from drafttree.formats.checkpoint import Checkpoint, read_checkpoint
from drafttree.formats.drafter import is_drafter
from drafttree.formats.gguf_checkpoint import GgufMap, read_gguf_checkpoint
from drafttree.formats.hub import locate
from drafttree.formats.hub_names import parse_hub_name
from drafttree.formats.hub_repair import with_repairs
from drafttree.formats.installed import full_name
from drafttree.formats.ollama import read_ollama_checkpoint
from drafttree.formats.ollama_store import is_ollama_name
from drafttree.models.base import Model
from drafttree.models.config import Unsupported
from drafttree.models.families import GGUF_ARCHITECTURES, read_family
from drafttree.models.loader import Loader
from drafttree.models.memory import TooLarge, check_family_fits
from drafttree.models.preflight import Admit, Preflight
from drafttree.text.loading import load_tokenizer
from drafttree.text.tokenizer import Tokenizer

# "auto" never takes the adapter for a feature that one of these lacks. Such a model is rare, and would be much slower
# than its relatives, so its user should choose.
NEVER_ADAPTED = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "opt", "mamba2", "granitemoehybrid")


def needs_adapter(config: Mapping[str, Any], backend: str) -> bool:
    """Whether a model must run through transformers. One that cannot run on this back end at all is refused."""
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
        if backend == "native" or (backend == "auto" and config["model_type"] in NEVER_ADAPTED):
            raise Unsupported(f"{error} With backend='torch', transformers can run it.") from None
        return True


def is_adapted(checkpoint: Checkpoint, backend: str) -> bool:
    return (is_drafter(checkpoint.config) or not checkpoint.is_gguf) and needs_adapter(checkpoint.config, backend)


def admit_model(checkpoint: Checkpoint, ops: Ops, format: str | None = None) -> None:
    """Refuses a model that cannot fit, and announces one that transformers will run. No weights are read."""
    if not is_adapted(checkpoint, ops.backend):
        family = read_family(checkpoint.config)
        Loader(checkpoint, ops, format, family.prefix, family.ignored, None)  # Refuses tensor types that we lack.
        check_family_fits(checkpoint, ops, format)
        return
    from drafttree.models.adapter import stored_type, weight_bytes

    needed = weight_bytes(checkpoint)
    if needed > (free := ops.free_bytes()):
        raise TooLarge(
            checkpoint.name, needed, free, "transformers runs it and cannot quantize, so use a smaller model"
        )
    warnings.warn(
        f"{checkpoint.name} is of the type {checkpoint.config['model_type']}, and runs through transformers rather "
        f"than on drafttree's kernels; its weights will take {decimal(needed)} in {stored_type(checkpoint)}.",
        stacklevel=2,
    )


def _read(name: str, path: Path, architectures: Mapping[str, GgufMap]) -> Checkpoint:
    return read_checkpoint(name, path) if path.is_dir() else read_gguf_checkpoint(name, path, architectures)


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    backend: str = "auto",
    admit: Admit = lambda _: None,
    architectures: Mapping[str, GgufMap] = GGUF_ARCHITECTURES,
) -> Checkpoint:
    """The checkpoint for any name of a model. `admit` sees it before its weights are downloaded or read."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise DrafttreeError(f"The model is {model!r}; give a hub name such as owner/model, a folder or a GGUF file.")
    name = full_name(os.fspath(model))
    path = Path(os.path.expanduser(name))
    preflight = Preflight(lambda config: is_drafter(config) or needs_adapter(config, backend), admit, architectures)
    if os.path.isdir(path) or os.path.isfile(path):
        checkpoint = _read(name, path, architectures)
    elif is_ollama_name(name):
        if revision:
            raise DrafttreeError(f"revision is {revision!r}, but {name} is not on the hub; leave it out.")
        checkpoint = read_ollama_checkpoint(name, architectures)
    else:
        hub_name = parse_hub_name(name, revision)
        checkpoint = _read(str(hub_name), locate(hub_name, preflight), architectures)
    if not preflight.admitted:
        admit(checkpoint)
    return checkpoint


def open_target(
    model: str | os.PathLike[str], revision: str | None = None, backend: str = "auto", admit: Admit = lambda _: None
) -> tuple[Checkpoint, Tokenizer]:
    """A model's checkpoint and tokenizer. Damaged files in the hub's cache are downloaded again."""

    def read() -> tuple[Checkpoint, Tokenizer]:
        checkpoint = open_checkpoint(model, revision, backend, admit)
        is_adapted(checkpoint, backend)  # Refuses a drafter as such, before its lack of a tokenizer.
        return checkpoint, load_tokenizer(checkpoint)

    return with_repairs(read)


def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    format: str | None = None,
    kv_cache: CacheType | None = None,
    max_context: int | None = None,
) -> Model:
    """Reads the weights. `admit_model` says beforehand whether they fit."""
    try:
        if is_adapted(checkpoint, ops.backend):
            from drafttree.models.adapter import load_adapted

            return load_adapted(checkpoint, ops)  # type: ignore[arg-type]
        family = read_family(checkpoint.config)
        return family.build(Loader(checkpoint, ops, format, family.prefix, family.ignored, kv_cache, max_context))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise DrafttreeError(
            f"Memory ran out while loading {checkpoint.name}; use a smaller model or quantized weights."
        ) from error
