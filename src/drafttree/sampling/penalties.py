"""The repetition, presence and frequency penalties of one request, with its logit_bias."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from drafttree.backends.ops import SharedPenalties
from drafttree.params import SamplingParams


class Penalties:
    """Keeps the penalties of the text in arrays, which every node shares. A node adds only those of its own path.

    With a frequency penalty of 1, the output [7, 7, 9] shares the biases {7: -2, 9: -1}. The node with the path [9, 4]
    has its own {9: -2, 4: -1}, which replace them for those two tokens.
    """

    def __init__(self, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._params = params
        self._logit_bias = params.logit_bias or {}
        self._penalizes_repeats = params.repetition_penalty != 1
        self._penalizes_counts = bool(params.presence_penalty or params.frequency_penalty)
        self._seen = set(prompt) if self._penalizes_repeats else set()
        self._counts: Counter[int] = Counter()  # How often each token was generated.
        self._bias_index = {token: index for index, token in enumerate(self._logit_bias)}
        self._shared = SharedPenalties(
            repeated=np.fromiter(self._seen, np.int32),
            biased=np.fromiter(self._logit_bias, np.int32),
            biases=np.fromiter(self._logit_bias.values(), np.float64).astype(np.float32),
        )

    @property
    def shared(self) -> SharedPenalties | None:
        """None if there is nothing to apply. `append` makes new arrays, so a rule that holds these stays as it is."""
        return self._shared if self._seen or self._bias_index else None

    def append(self, token: int) -> None:
        """Adds a generated token to the text."""
        repeated, biased, biases = self._shared
        if self._penalizes_repeats and token not in self._seen:
            self._seen.add(token)
            repeated = np.append(repeated, np.int32(token))
        if self._penalizes_counts:
            self._counts[token] += 1
            bias = np.float32(self._bias(token, self._counts[token]))
            if token in self._bias_index:
                biases = biases.copy()
                biases[self._bias_index[token]] = bias
            else:
                self._bias_index[token] = len(biased)
                biased = np.append(biased, np.int32(token))
                biases = np.append(biases, bias)
        self._shared = SharedPenalties(repeated, biased, biases)

    def repeated_on(self, path: Sequence[int]) -> list[int]:
        """The tokens that get the repetition penalty only because they are on `path`."""
        if not self._penalizes_repeats:
            return []
        return [token for token in set(path) if token not in self._seen]

    def biases_on(self, path: Sequence[int]) -> dict[int, float]:
        """The whole bias of each token whose count `path` changes."""
        if not self._penalizes_counts:
            return {}
        return {token: self._bias(token, self._counts[token] + count) for token, count in Counter(path).items()}

    def _bias(self, token: int, count: int) -> float:
        """Worked out in double precision from the count, and rounded to float32 once. Seeded outputs depend on that."""
        params = self._params
        return self._logit_bias.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
