"""The output head, which turns hidden states into logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from drafttree.backends.ops import Activation, Floats, Ids, Matrix, Norm, Ops, Weight


@dataclass(frozen=True)
class LmHead:
    """logits = weight(norm(hidden)). A constant scale on the logits is folded into the norm's weight."""

    ops: Ops
    weight: Weight  # [tokens, hidden_size]
    norm: Norm | None = None  # The model's final norm.
    softcap: float = 0.0  # Unless 0, a logit x becomes softcap * tanh(x / softcap).

    def __call__(self, hidden: Matrix) -> Matrix:
        """[rows, hidden_size] to [rows, tokens]."""
        return self.ops.linear(hidden, self.weight, self.norm, None, *self._epilogue)

    @property
    def _epilogue(self) -> tuple[Activation, float]:
        return ("softcap", self.softcap) if self.softcap else ("", 1.0)

    def features(self, hidden: Matrix) -> Matrix:
        """The hidden states after the final norm, as the weight sees them."""
        return hidden if self.norm is None else self.ops.normalize(hidden, self.norm)

    def without_norm(self) -> "LmHead":
        """The head for `features`, which are normed already."""
        return replace(self, norm=None)

    def known(self, ids: Ids) -> Ids:
        """Those of these tokens that it has logits for. A head of another tokenizer lacks some."""
        return ids

    def subset(self, ids: Ids) -> "LmHead":
        """A head whose column i is the logit of token `ids[i]`. It copies those rows of the weight."""
        return replace(self, weight=self.ops.subset(self.weight, ids))

    def call_subsets(self, hidden: Matrix, subsets: Sequence["LmHead"]) -> list[Matrix]:
        """The logits of several subsets of this head, in one op that norms `hidden` once."""
        return self.ops.linears(hidden, [subset.weight for subset in subsets], self.norm, *self._epilogue)

    def to_numpy(self, ids: Sequence[int]) -> tuple[Floats, Floats]:
        """The weight's rows for these tokens, [tokens, hidden_size], and their biases, [tokens]."""
        ops = self.ops
        rows = ops.to_numpy(ops.embed(self.weight, ids))
        zeros = ops.from_numpy(np.zeros((1, rows.shape[1]), np.float32))
        return rows, ops.to_numpy(ops.linear(zeros, self.weight))[0, ids]
