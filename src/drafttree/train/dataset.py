"""The stored features as tensors, with the target's rows for the tokens in them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from drafttree.drafters.trim import default_size, kept_tokens
from drafttree.formats.features import Features
from drafttree.models.decoder import Decoder

Rows = NDArray[np.int64]

COMMON = 2048  # The loss compares with the target on this many common tokens, and on the batch's own.
SAMPLE = 16384  # Rows that the whitening is fitted to.
FLOOR = 2.0  # Whitening adds this many typical variances to each. The weakest directions are mostly noise.


class Whitening(NamedTuple):
    """Maps vectors to zero mean and about equal variance in every direction.

    A few directions hold most of the variance of hidden states, which slows gradient descent.
    """

    mean: Tensor
    matrix: Tensor
    inverse: Tensor

    @classmethod
    def fit(cls, values: Tensor, floor: float) -> "Whitening":
        mean = values.mean(0)
        centered = values - mean
        variances, axes = torch.linalg.eigh((centered.T @ centered / len(values)).cpu().double())
        typical = max(variances.median(), variances.mean() / 10)  # With few values, most variances are zero.
        spread = (variances.clamp(min=0) + floor * typical + 1e-9).sqrt()
        return cls(mean, *(((axes * scale) @ axes.T).to(values) for scale in (1 / spread, spread)))

    def layer(self) -> tuple[Tensor, Tensor]:
        return self.matrix, -self.matrix @ self.mean


class FeatureDataset:
    def __init__(self, features: Features, target: Decoder, special: Sequence[int], device: torch.device) -> None:
        self._states, self.device, ops = features.states, device, target.ops
        self.texts = [text for text in features.texts if not text.held_out]
        self.held_out = [text for text in features.texts if text.held_out and text.end - text.answer > 1]
        rows = np.concatenate([np.arange(text.start, text.end) for text in self.texts])
        counts = np.bincount(features.tokens[rows], minlength=target.vocab_size)
        seen = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        self.kept = kept_tokens(default_size(target.vocab_size), target.vocab_size, [*special, *seen])

        # Our own numbering: the kept tokens, most common first, and then the others that occur.
        ids = np.concatenate([self.kept, np.setdiff1d(features.tokens, self.kept)]).astype(np.int32)
        numbers = np.zeros(target.vocab_size, np.int64)
        numbers[ids] = np.arange(len(ids))
        self._tokens = numbers[features.tokens]
        self.head, self.bias = map(self._tensor, target.lm_head.to_numpy(ids.tolist()))
        self._embedding = self._tensor(ops.to_numpy(ops.embed(target.embedding, ids.tolist())))

        sample = rows[:: -(-len(rows) // SAMPLE)]
        self.whitenings = {
            "hidden": Whitening.fit(self.states(sample), FLOOR),
            "token": Whitening.fit(self.embedded(sample), 1.0),
        }
        if len(sources := np.concatenate([np.arange(text.source, text.start) for text in self.texts])):
            self.whitenings["source"] = Whitening.fit(self.states(sources[:: -(-len(sources) // SAMPLE)]), FLOOR)
        # Students predict whitened states. This is the target's head for those.
        hidden = self.whitenings["hidden"]
        self.white_head, self.white_bias = self.head @ hidden.inverse, self.head @ hidden.mean + self.bias

    def _tensor(self, values: NDArray[np.floating]) -> Tensor:
        return torch.tensor(values, device=self.device).float()

    def states(self, rows: Rows) -> Tensor:
        return self._tensor(self._states[rows])

    def whitened(self, rows: Rows) -> Tensor:
        return functional.linear(self.states(rows), *self.whitenings["hidden"].layer())

    def tokens(self, rows: Rows) -> Tensor:
        return torch.tensor(self._tokens[rows], device=self.device)

    def embedded(self, rows: Rows) -> Tensor:
        return self._embedding[self.tokens(rows)]

    def logits(self, predicted: Tensor, size: int | None = None) -> Tensor:
        """[row, token] logits from whitened states, over the kept tokens or the `size` most common."""
        size = min(size or len(self.kept), len(self.kept))
        return functional.linear(predicted, self.white_head[:size], self.white_bias[:size])

    def is_right(self, predicted: Tensor, rows: Rows, size: int | None = None) -> Tensor:
        """Whether each prediction's best guess is the token that came."""
        return self.logits(predicted, size).argmax(1) == self.tokens(rows)
