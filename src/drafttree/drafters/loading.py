"""Opens the drafter that a user names, and checks that it suits the target."""

import os

from drafttree.backends.ops import Ops
from drafttree.drafters import published
from drafttree.drafters.base import AnyDrafter
from drafttree.drafters.foreign import ForeignDrafter
from drafttree.drafters.heads import HEADS
from drafttree.drafters.heads.base import describe, require_hidden_states
from drafttree.drafters.model import DraftModel
from drafttree.drafters.published.base import Target
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.drafter import is_drafter, read_head_config
from drafttree.formats.heads import head_kind
from drafttree.formats.hub_repair import with_repairs
from drafttree.models import admit_model, load_model, open_checkpoint
from drafttree.models.base import Model
from drafttree.models.decoder import Decoder
from drafttree.models.families import GGUF_ARCHITECTURES
from drafttree.models.memory import TooLarge
from drafttree.params import check_choice
from drafttree.text.bridge import NO_TWIN, Bridge
from drafttree.text.loading import load_tokenizer
from drafttree.text.tokenizer import Tokenizer

ARCHITECTURES = GGUF_ARCHITECTURES | published.GGUF_ARCHITECTURES
BUILT_IN = "mtp"  # As a drafter's name, it stands for the target's own MTP layer.
DRAFT_FORMAT = "int8"


def _format(ops: Ops) -> str | None:
    return DRAFT_FORMAT if DRAFT_FORMAT in ops.formats else None


def load_drafter(
    name: str | os.PathLike[str], target: Model, target_checkpoint: Checkpoint, tokenizer: Tokenizer
) -> AnyDrafter:
    target_name = target_checkpoint.name
    if name == BUILT_IN:
        decoder = require_hidden_states(target, target_name)
        return published.LOADERS["mtp"](target_checkpoint, Target(decoder, target_checkpoint))

    def admit(checkpoint: Checkpoint) -> None:
        if is_drafter(checkpoint.config):
            return
        try:
            admit_model(checkpoint, target.ops, _format(target.ops))
        except TooLarge as error:  # Its remedies are settings of the target.
            raise TooLarge(error.name, error.needed_bytes, error.free_bytes, "use a smaller drafter") from None

    def read() -> AnyDrafter:
        checkpoint = open_checkpoint(name, backend=target.ops.backend, admit=admit, architectures=ARCHITECTURES)
        if kind := head_kind(checkpoint.config):
            return published.LOADERS[kind](
                checkpoint, Target(require_hidden_states(target, target_name), target_checkpoint)
            )
        load = _load_head if is_drafter(checkpoint.config) else _load_model
        return load(checkpoint, target, target_name, tokenizer)

    return with_repairs(read)


def _load_head(checkpoint: Checkpoint, target: Model, target_name: str, tokenizer: Tokenizer) -> AnyDrafter:
    head_config, decoder = read_head_config(checkpoint), require_hidden_states(target, target_name)
    check_choice(f"The kind of the drafter {checkpoint.name}", head_config.kind, list(HEADS))
    if difference := head_config.target.difference(describe(decoder, target_name, tokenizer)):
        raise DrafttreeError(
            f"The drafter {checkpoint.name} was trained for {head_config.target.name!s:.200}, and {target_name} has "
            f"{difference}; use that model, or make a drafter for this one with `drafttree train`."
        )
    return HEADS[head_config.kind](checkpoint, head_config, decoder)


def _load_model(checkpoint: Checkpoint, target: Model, target_name: str, tokenizer: Tokenizer) -> AnyDrafter:
    name, ops = checkpoint.name, target.ops
    own_tokenizer = load_tokenizer(checkpoint)
    difference = tokenizer.difference(own_tokenizer)
    model = load_model(checkpoint, ops, _format(ops))
    if model.verifies == "nothing" or bool(model.max_source) != bool(target.max_source):
        why = "cannot take a guess back" if model.verifies == "nothing" else "or its target has no encoder"
        raise DrafttreeError(f"The drafter {name} {why}; use a drafter of the same family as {target_name}.")
    if not difference:
        return DraftModel(model)
    if isinstance(model, Decoder) and not target.max_source:
        bridge = Bridge(tokenizer, target.vocab_size, own_tokenizer, model.vocab_size)
        if (bridge.twins != NO_TWIN).any():
            return ForeignDrafter(model, own_tokenizer, bridge)
    raise DrafttreeError(
        f"The drafter {name} has another tokenizer than {target_name} ({difference}), which works only for a decoder "
        "on our own kernels that shares some tokens; use a drafter of the same family."
    )
