"""What `drafttree models` and `drafttree pull` do: size a model up from its header, and fetch it with its drafter."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

from drafttree.backends import open_backend
from drafttree.backends.machine import free_memory_bytes
from drafttree.backends.ops import CacheType, Ops
from drafttree.drafters.choice import candidates
from drafttree.drafters.loading import ARCHITECTURES, BUILT_IN, DRAFT_FORMAT
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.drafter import is_drafter
from drafttree.formats.hub_headers import RemoteTensor, UncheckedDownload
from drafttree.formats.hub_repair import with_repairs
from drafttree.formats.installed import OLLAMA, InstalledModel
from drafttree.models import admit_model, is_adapted, open_checkpoint, open_target
from drafttree.models.config import Unsupported
from drafttree.models.families import read_family
from drafttree.models.outline import outline
from drafttree.models.partners import find_partner
from drafttree.params import check_choice
from drafttree.speculation.proposers.external import names_a_class
from drafttree.text.loading import load_tokenizer


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a model's header tells. A figure is None where it tells nothing."""

    name: str
    size_bytes: int | None = None  # Of its files.
    is_downloaded: bool = True
    architecture: str | None = None
    runs_on: str | None = None  # "kernels" or "transformers". None if there is a `problem`.
    problem: str | None = None
    drafter: str | None = None
    weight_bytes: int | None = None  # In memory.
    drafter_bytes: int | None = None
    token_bytes: int | None = None  # Of the KV cache.
    max_context: int | None = None
    free_bytes: int | None = None


class _HeaderRead(Exception):
    """Ends the opening of a checkpoint before its weights are downloaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint


def _read_header(name: str, revision: str | None = None) -> Checkpoint:
    """A checkpoint, which may still be on the hub."""

    def stop(checkpoint: Checkpoint) -> None:
        raise _HeaderRead(checkpoint)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UncheckedDownload)
        try:
            return open_checkpoint(name, revision, admit=stop, architectures=ARCHITECTURES)
        except _HeaderRead as read:
            return read.checkpoint
        except UncheckedDownload:
            raise DrafttreeError(
                f"The hub serves no parts of files, so the header of {name} cannot be read; run `drafttree pull` first."
            ) from None


def _drafters(checkpoint: Checkpoint, format: str | None) -> list[str]:
    """Those that `draft="auto"` would try. For a model that transformers runs, only loading it tells of others."""
    if is_adapted(checkpoint, "auto"):
        return list(filter(None, [find_partner(checkpoint)]))
    return list(dict.fromkeys(candidates(outline(checkpoint, format).model, checkpoint)))


def _on_kernels(checkpoint: Checkpoint, format: str | None, kv_cache: CacheType | None) -> Description:
    if is_drafter(checkpoint.config):
        raise DrafttreeError(f"{checkpoint.name} is a draft head; give it as --draft, and its target as the model.")
    read_family(checkpoint.config)
    model, weight_bytes = outline(checkpoint, format, kv_cache)
    return Description(
        name=checkpoint.name,
        architecture=checkpoint.config["model_type"],
        runs_on="kernels",
        drafter=next(candidates(model, checkpoint), None),
        weight_bytes=weight_bytes,
        token_bytes=model.token_bytes,
        max_context=model.max_context,
    )


def describe_installed(model: InstalledModel) -> Description:
    """A quick look, with no request to the hub, no tokenizer and no question to transformers."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about generating from it.
            checkpoint = open_checkpoint(model.name if model.source == OLLAMA else model.path)
            description = _on_kernels(replace(checkpoint, name=model.name), None, None)
    except DrafttreeError as error:
        description = Description(name=model.name, problem=str(error))
    return replace(description, size_bytes=model.size_bytes)


def _drafter_bytes(name: str | None) -> int | None:
    """The memory of a drafter's weights. For a head it is the size of its file, of which floats will be quantized."""
    if name in (None, BUILT_IN):
        return None
    try:
        checkpoint = _read_header(name)
        if is_drafter(checkpoint.config):
            return _stored_bytes(checkpoint)
        return outline(checkpoint, DRAFT_FORMAT).weight_bytes
    except DrafttreeError as error:
        warnings.warn(f"The drafter's memory is not counted. {error}", stacklevel=2)
        return None


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.size_bytes for tensor in checkpoint.tensors.values())


def _format(ops: Ops, weights: str) -> str | None:
    check_choice("weights", weights, ("auto", *ops.formats))
    return None if weights == "auto" else weights


def describe(name: str, revision: str | None, weights: str, kv_cache: str) -> Description:
    """A model on this machine or on the hub, as it would load on the CPU. No weights are read or downloaded."""
    ops = open_backend("native", "cpu", None)
    format = _format(ops, weights)
    check_choice("kv_cache", kv_cache, ("auto", *ops.kv_caches))
    checkpoint = _read_header(name, revision)
    try:
        description = _on_kernels(checkpoint, format, None if kv_cache == "auto" else "int8")
    except Unsupported:
        if not is_adapted(checkpoint, "auto"):  # This refuses what transformers cannot run either.
            raise
        from drafttree.models.adapter import weight_bytes

        check_choice("For a model that transformers runs, weights", weights, ("auto",))
        description = Description(
            name=checkpoint.name,
            architecture=checkpoint.config["model_type"],
            runs_on="transformers",
            drafter=find_partner(checkpoint),
            weight_bytes=weight_bytes(checkpoint),
        )
    load_tokenizer(checkpoint)  # It may be refused too.
    return replace(
        description,
        size_bytes=_stored_bytes(checkpoint),
        is_downloaded=not any(isinstance(tensor, RemoteTensor) for tensor in checkpoint.tensors.values()),
        drafter_bytes=_drafter_bytes(description.drafter),
        free_bytes=free_memory_bytes(),
    )


def _fetch_drafter(name: str) -> None:
    if name != BUILT_IN and not names_a_class(name):
        with_repairs(partial(open_checkpoint, name, architectures=ARCHITECTURES))


def pull(name: str, draft: str | None, revision: str | None, weights: str) -> tuple[str, str | None]:
    """Downloads what the cache lacks of a model and its drafter. Returns the names of both."""
    ops = open_backend("native", "cpu", None)
    format = _format(ops, weights)
    checkpoint, _ = open_target(name, revision, admit=lambda checkpoint: admit_model(checkpoint, ops, format))
    if draft != "auto":
        if draft:
            _fetch_drafter(draft)
        return checkpoint.name, draft
    for drafter in _drafters(checkpoint, format):
        try:
            _fetch_drafter(drafter)
            return checkpoint.name, drafter
        except DrafttreeError as error:
            warnings.warn(f"Going on without the drafter {drafter}. {error}", stacklevel=2)
    return checkpoint.name, None
