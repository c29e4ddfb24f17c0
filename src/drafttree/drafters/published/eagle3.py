"""EAGLE-3 and 3.1: one Llama layer over the target's hidden states at several depths.

    x = previous + attention([norm(embedding); norm(previous)])
    output = x + mlp(norm(x))

`previous` is fc(the target's taps, side by side), or the parent's output. The output head has a norm of its own, and
often only some of the target's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from drafttree.backends.ops import Ids, Matrix, Norm
from drafttree.drafters.hidden import HiddenStates
from drafttree.drafters.published.autoregressive import (
    AutoregressiveHead,
    HeadParts,
    open_loader,
    own_or_shared,
    width_of,
)
from drafttree.drafters.published.base import Target, read_draft_tokens
from drafttree.drafters.published.eagle3_formats import (
    IGNORED,
    LAYER,
    Settings,
    checked_taps,
    read_settings,
    with_usual_names,
)
from drafttree.drafters.trim import TrimmedHead
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.blocks import Attention, Block, PassInputs, Rows
from drafttree.models.families.llama import Llama
from drafttree.models.lm_head import LmHead
from drafttree.models.loader import Loader


class JoinedAttention(Attention):
    """Attention whose projections read the pass's one token input, which is twice as wide as the residual stream."""

    def __call__(self, x: Matrix, inputs: PassInputs, keep: Rows | None) -> Matrix:
        (joined,) = inputs.token_inputs
        return self.add_output(inputs.ops, x, self.attend(joined, inputs), keep)


@dataclass(frozen=True)
class ReducedHead(LmHead):
    """An output head whose weight has rows for only some tokens. Its `subset` takes tokens, as any head's does."""

    tokens: Ids = field(kw_only=True)  # In rising order, one for each row.

    def known(self, ids: Ids) -> Ids:
        places = np.searchsorted(self.tokens, ids).clip(max=len(self.tokens) - 1)
        return np.asarray(ids[self.tokens[places] == ids], np.int32)

    def subset(self, ids: Ids) -> LmHead:
        return LmHead(self.ops, self.weight, self.norm).subset(np.searchsorted(self.tokens, ids).astype(np.int32))


def _find_taps(name: str, settings: Settings, target: Target) -> list[int]:
    """The layers to read. It refuses a target other than the one that the head was made for."""
    model, layers = target.model, len(target.model.parts.layers)

    def refuse(wanted: str, found: str) -> NoReturn:
        raise DrafttreeError(
            f"The drafter {name} is for a model with {wanted}, and {target.checkpoint.name} has {found}; "
            "use the model that it was trained for, or another drafter."
        )

    if model.max_source:
        refuse("no encoder", "one")
    if settings.target_width != width_of(target):
        refuse(f"a hidden size of {settings.target_width}", str(width_of(target)))
    if settings.layer.vocab_size != model.vocab_size:
        refuse(f"{settings.layer.vocab_size} tokens", str(model.vocab_size))
    if settings.target_layers not in (None, layers):
        refuse(f"{settings.target_layers} layers", str(layers))
    return checked_taps(settings, layers) or refuse(f"at least {max(settings.taps or [7])} layers", str(layers))


def _load_blocks(loader: Loader, family: Llama) -> Sequence[Block]:
    heads, name = family.heads, f"{LAYER}.self_attn"
    counts = {"q_proj": heads.query_heads, "k_proj": heads.kv_shape.heads, "v_proj": heads.kv_shape.heads}
    attention = JoinedAttention(
        projections=[
            loader.linear(f"{name}.{part}", count * heads.head_size, 2 * family.hidden_size, family.qkv_bias)
            for part, count in counts.items()
        ],
        output=heads.output(loader, name, family.output_bias),
        layer=0,
        kv_shape=heads.kv_shape,
        options=family.options(loader, 0),
        rope=family.ropes[0],
    )
    return attention, family.mlp(loader, 0)


def _load_lm_head(loader: Loader, tokens: Ids | None, width: int, norm: Norm | None, target: Target) -> LmHead:
    ops, shared = loader.ops, target.model.lm_head.weight
    if tokens is None:
        return LmHead(ops, own_or_shared(loader, "lm_head", width, target, shared), norm)
    order = np.argsort(tokens).astype(np.int32)
    if "lm_head.weight" not in loader.unused:
        weight = ops.subset(shared, tokens[order])
    else:
        weight = loader.linear("lm_head", len(tokens), width)
        if (np.diff(tokens) < 0).any():
            weight = ops.subset(weight, order)
    return ReducedHead(ops, weight, norm, tokens=tokens[order])


class Eagle3(AutoregressiveHead):
    kind = "eagle3"

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        checkpoint = with_usual_names(checkpoint)
        settings = read_settings(checkpoint)
        family, model = settings.layer, target.model
        width, target_width = family.hidden_size, settings.target_width
        layers = _find_taps(checkpoint.name, settings, target)
        self.taps = [layer for layer in layers if layer < len(model.parts.layers)]
        self._reads_last = len(self.taps) < len(layers)

        loader = open_loader(checkpoint, target, IGNORED)
        joined_width = len(layers) * target_width
        normed_taps = range(len(layers) if settings.fc_norm else 0)
        self._tap_norms = [family.norm(loader, f"fc_norm.{index}", target_width) for index in normed_taps]
        self._input_norm = family.norm(loader, "input_norm", joined_width) if settings.norm_before_fc else None
        self._fc = loader.linear("fc", width, joined_width)
        self._token_norm = family.norm(loader, f"{LAYER}.input_layernorm")
        self._previous_norm = family.norm(loader, f"{LAYER}.hidden_norm")
        self._norms_residual = settings.norm_before_residual

        if width != target_width:  # The target's would not fit.
            for name in {"embed_tokens.weight", "lm_head.weight"} - loader.unused.keys():
                raise DrafttreeError(
                    f"The drafter {checkpoint.name} has no {name}, and its hidden size is {width} where that of "
                    f"{target.checkpoint.name} is {target_width}; use a copy of the head that has this tensor."
                )
        if checkpoint.config.get("embed_requires_grad"):
            embedding = loader.linear("embed_tokens", model.vocab_size, width)
        else:
            embedding = own_or_shared(loader, "embed_tokens", width, target, model.embedding)
        norm = family.norm(loader, "norm")
        output_norm, head_norm = (norm, None) if settings.norm_output else (None, norm)
        lm_head = _load_lm_head(loader, read_draft_tokens(checkpoint, model.vocab_size), width, head_norm, target)
        (layer,) = loader.layers(1, lambda _: _load_blocks(loader, family))
        super().__init__(loader, target, HeadParts(embedding, layer, output_norm, lm_head, family.window))
        if isinstance(lm_head, ReducedHead):
            self.trained_vocabulary = TrimmedHead(self, lm_head.tokens, lm_head.weight)

    def features(self, hidden: HiddenStates, rows: Sequence[int]) -> Matrix:
        ops = self.ops
        taps = [ops.take(tap, rows) for tap in [*hidden.taps, *([hidden.last] if self._reads_last else [])]]
        if self._tap_norms:
            taps = [ops.normalize(tap, norm) for tap, norm in zip(taps, self._tap_norms, strict=True)]
        return ops.concat(taps, 1)

    def project(self, features: Matrix) -> Matrix:
        return self.ops.linear(features, self._fc, self._input_norm)

    def layer_input(self, embedded: Matrix, previous: Matrix, inputs: PassInputs) -> tuple[Matrix, PassInputs]:
        ops = self.ops
        normed = ops.normalize(previous, self._previous_norm)
        joined = ops.concat([ops.normalize(embedded, self._token_norm), normed], 1)
        return normed if self._norms_residual else previous, inputs._replace(token_inputs=[joined])

    def logits(self, hidden: Matrix) -> Matrix:
        if not self.trained_vocabulary:
            return self.lm_head(hidden)
        rows = len(self.ops.to_numpy(hidden))
        return self.trained_vocabulary.logits(hidden, [None], [rows])
