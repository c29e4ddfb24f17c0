"""Qwen3.5's multi-token prediction layer, from the target's own checkpoint or from an `mtp-` GGUF file.

    output = norm(layer(fc([norm(embedding); norm(previous)])))

The layer is one of the family's full-attention layers, with experts if the target has them. `previous` is the target's
hidden state after its final norm, or the parent's output. The embedding and the output head are the target's.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from drafttree.backends.ops import Matrix
from drafttree.drafters.hidden import HiddenStates
from drafttree.drafters.published.autoregressive import AutoregressiveHead, HeadParts, open_loader, own_or_shared
from drafttree.drafters.published.base import Target
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.blocks import Block, PassInputs
from drafttree.models.families import read_family
from drafttree.models.families.qwen3_5 import MOE_TYPE, MTP_NORMS_LESS_ONE, MTP_TYPE, TEXT_TYPE, Qwen35, text_type
from drafttree.models.lm_head import LmHead

MODEL_TYPES = ("qwen3_5", TEXT_TYPE, "qwen3_5_moe", MOE_TYPE)
PREFIX = re.compile(r"^(model\.)?mtp\.")


def _layer_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """The MTP tensors alone. Those of the layer get the names of a model's first layer."""
    tensors = {
        PREFIX.sub("mtp.", name).replace("mtp.layers.0.", "model.layers.0."): tensor
        for name, tensor in checkpoint.tensors.items()
        if PREFIX.match(name)
    }
    is_gguf = checkpoint.is_gguf and not checkpoint.config.get(MTP_NORMS_LESS_ONE)  # The loader adds 1 to the others'.
    return replace(checkpoint, name=f"{checkpoint.name} (MTP)", tensors=tensors, is_gguf=is_gguf)


def _has_layer(checkpoint: Checkpoint) -> bool:
    return "mtp.fc.weight" in _layer_checkpoint(checkpoint).tensors


def has_built_in_layer(checkpoint: Checkpoint) -> bool:
    """Whether this is a whole model with an MTP layer. Its config may announce one that the file lacks."""
    return checkpoint.config.get("model_type") in MODEL_TYPES and _has_layer(checkpoint)


def _read_family(checkpoint: Checkpoint, target: Target) -> Qwen35:
    """The layer's sizes, once they are known to suit the target."""
    name, target_name = checkpoint.name, target.checkpoint.name
    if not _has_layer(checkpoint):
        raise DrafttreeError(
            f"{name} has no MTP layer; give an mtp- GGUF file of the same model as `draft`, or use draft='auto'."
        )
    theirs = read_family(target.checkpoint.config)
    if not isinstance(theirs, Qwen35):
        raise DrafttreeError(
            f"The MTP layer of {name} needs a Qwen3.5 model, and {target_name} is of the type "
            f"{target.checkpoint.config['model_type']}; use another drafter."
        )
    if checkpoint.config.get("model_type") != MTP_TYPE:
        return theirs
    own = read_family(checkpoint.config | {"model_type": text_type(checkpoint.config)})
    assert isinstance(own, Qwen35)
    sizes = {
        "hidden size": (own.hidden_size, theirs.hidden_size),
        "number of layers": (len(own.kinds), len(theirs.kinds)),
        "vocabulary size": (own.vocab_size, theirs.vocab_size),
    }
    for size, (wanted, found) in sizes.items():
        if wanted != found:
            raise DrafttreeError(
                f"The drafter {name} is for a model whose {size} is {wanted}, and that of {target_name} is {found}; "
                "use the mtp- file of that same model."
            )
    return own


class Mtp(AutoregressiveHead):
    kind = "mtp"

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        family, model = _read_family(checkpoint, target), target.model
        loader = open_loader(_layer_checkpoint(checkpoint), target, ignored="rotary_emb")
        width = family.hidden_size
        self._target = model
        self._token_norm = family.norm(loader, "mtp.pre_fc_norm_embedding")
        self._previous_norm = family.norm(loader, "mtp.pre_fc_norm_hidden")

        def blocks(index: int) -> Sequence[Block]:
            self._fc = loader.linear("mtp.fc", width, 2 * width)
            return family.attention(loader, index), family.feed_forward(loader, index)

        parts = HeadParts(
            embedding=own_or_shared(loader, "mtp.embed_tokens", width, target, model.embedding),
            layer=loader.layers(1, blocks)[0],
            output_norm=family.norm(loader, "mtp.norm") if "mtp.norm.weight" in loader.unused else model.lm_head.norm,
            lm_head=LmHead(
                model.ops, own_or_shared(loader, "mtp.shared_head.head", width, target, model.lm_head.weight)
            ),
        )
        super().__init__(loader, target, parts)

    def features(self, hidden: HiddenStates, rows: Sequence[int]) -> Matrix:
        return self._target.features(self.ops.take(hidden.last, rows))

    def layer_input(self, embedded: Matrix, previous: Matrix, inputs: PassInputs) -> tuple[Matrix, PassInputs]:
        ops = self.ops
        joined = ops.concat(
            [ops.normalize(embedded, self._token_norm), ops.normalize(previous, self._previous_norm)], 1
        )
        return ops.linear(joined, self._fc), inputs
