"""The tensors of DFlash, DSpark and DFlash 2 that have a row for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drafttree.backends.native import decode
from drafttree.backends.ops import Floats, Ids, Weight
from drafttree.drafters.published.dflash_formats import DFlashConfig
from drafttree.formats.tensors import StoredTensor
from drafttree.models.lm_head import LmHead
from drafttree.models.loader import Loader

# A table is a copy of the target's if these rows differ by less than this fraction, which allows for quantization.
COMPARED_ROWS, COPY_TOLERANCE = 16, 0.15


@dataclass(frozen=True)
class MarkovLmHead(LmHead):
    """An output head with DSpark's w2, whose rows belong to the same tokens and are trimmed along with it."""

    w2: Weight | None = None

    def subset(self, ids: Ids) -> "MarkovLmHead":
        w2 = None if self.w2 is None else self.ops.subset(self.w2, ids)
        return replace(self, weight=self.ops.subset(self.weight, ids), w2=w2)


class Selector(NamedTuple):
    """DFlash 2's weights. Token b after a gains sum(predecessors[a] * projection(hidden) * successors[b])."""

    projection: Weight
    predecessors: Weight
    successors: Weight


def _read_rows(table: StoredTensor, rows: Sequence[int]) -> Floats:
    return np.vstack([decode(table.rows(row, 1)) for row in rows])


def _load_table(loader: Loader, name: str, targets: Weight, vocab_size: int, size: int) -> Weight:
    """The head's own embedding or output head. Most have none, or a frozen copy, and get the target's."""
    own = loader.unused.get(f"{name}.weight")
    if own is None:
        return targets
    if own.shape == (vocab_size, size):
        rows = [index * vocab_size // COMPARED_ROWS for index in range(COMPARED_ROWS)]
        expected = loader.ops.to_numpy(loader.ops.embed(targets, rows))
        if np.linalg.norm(_read_rows(own, rows) - expected) <= COPY_TOLERANCE * np.linalg.norm(expected):
            loader.skip(name)
            return targets
    return loader.linear(name, vocab_size, size)


def load_embedding(
    loader: Loader, config: DFlashConfig, targets: Weight, vocab_size: int, size: int
) -> tuple[Weight, Floats]:
    """The table, and the mask's row. That row may have been trained, even where the others are copies."""
    own = loader.unused.get("embed_tokens.weight")
    table = _load_table(loader, "embed_tokens", targets, vocab_size, size)
    if own is None:
        return table, np.array(loader.ops.to_numpy(loader.ops.embed(table, [config.mask_token])))
    return table, _read_rows(own, [config.mask_token])


def load_head(
    loader: Loader, config: DFlashConfig, targets: Weight, ids: Ids | None, vocab_size: int, size: int
) -> MarkovLmHead:
    """With the `ids` of a reduced vocabulary, its rows are those of these tokens in rising order."""
    ops = loader.ops
    if ids is None:
        weight = _load_table(loader, "lm_head", targets, vocab_size, size)
    elif "lm_head.weight" in loader.unused:
        weight = loader.linear("lm_head", len(ids), size)
    else:
        weight = ops.subset(targets, ids)
    rows = vocab_size if ids is None else len(ids)
    w2 = loader.linear("markov_head.markov_w2", rows, config.markov_rank) if config.markov_rank else None
    head = MarkovLmHead(ops, weight, None, config.softcap, w2)
    return head if ids is None or (np.diff(ids) > 0).all() else head.subset(np.argsort(ids).astype(np.int32))


def load_selector(loader: Loader, config: DFlashConfig, vocab_size: int, size: int) -> Selector:
    name, rank = "candidate_selector", config.selector_rank
    # The final norm carries the scale of the logits, which the selector's term does not have.
    (projection,) = loader.linears(f"{name}.hidden_projection", [rank], size, factor=1 / config.logit_scale)
    books = (loader.linear(f"{name}.{side}_codebook", vocab_size, rank) for side in ("predecessor", "successor"))
    return Selector(projection, *books)
